"""Random EXL3 experts. Any bits are a valid trellis, so nothing needs to be quantized."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparkfleet.synth.model import Ks, Model
from sparkfleet.synth.shards import Tensor
from sparkfleet_runtime.artifact.index import expert_prefix
from sparkfleet_runtime.artifact.ranks import STORED_SLICES
from sparkfleet_runtime.artifact.tensors import PROJECTIONS

_MCG = (0xCBAC1FED).to_bytes(4, "little")
_CODEBOOK_DEVIATION = 1.2441
_DOWN_GAIN = 3.0  # makes the routed experts' sum about as large as the residual stream


@dataclass(frozen=True, eq=False)
class _Whole:
    """A tensor before slicing. `axis` runs along the expert's width; without one, every rank has it all."""

    model: Model
    name: str
    dtype: str
    shape: tuple[int, ...]
    axis: int | None
    scale: float = 1.0


def expert_tensors(model: Model, layer: int, expert: int, ks: Ks, sliced: bool) -> Iterator[Tensor]:
    for projection, k in zip(PROJECTIONS, ks, strict=True):
        stem = expert_prefix(layer, expert) + projection
        wholes = _wholes(model, stem, k)
        for rank in range(STORED_SLICES) if sliced else [None]:
            prefix = stem if rank is None else f"{stem}.rank{rank}"
            yield Tensor(f"{prefix}.mcg", "I32", (), lambda: _MCG)
            for field, whole in wholes.items():
                shape = tuple(
                    size // STORED_SLICES if sliced and axis == whole.axis else size
                    for axis, size in enumerate(whole.shape)
                )
                yield Tensor(f"{prefix}.{field}", whole.dtype, shape, partial(_data, whole, rank))


def _wholes(model: Model, stem: str, k: int) -> dict[str, _Whole]:
    down = stem.endswith("down_proj")
    inputs, outputs = (model.width, model.hidden) if down else (model.hidden, model.width)
    scale = (_DOWN_GAIN if down else 1.0) / (_CODEBOOK_DEVIATION * sqrt(inputs))
    tiles = (inputs // 16, outputs // 16, 16 * k)
    return {
        "trellis": _Whole(model, f"{stem}.trellis", "I16", tiles, 0 if down else 1),
        "suh": _Whole(model, f"{stem}.suh", "F16", (inputs,), 0 if down else None, scale),
        "svh": _Whole(model, f"{stem}.svh", "F16", (outputs,), None if down else 0),
    }


def _data(whole: _Whole, rank: int | None) -> bytes:
    values = _values(whole)
    if rank is not None and whole.axis is not None:
        values = np.split(values, STORED_SLICES, whole.axis)[rank]
    # In a release each rank has scales of its own. Negating both keeps the weights those of the unsliced
    # layout, and still shows up a reader that takes one of them from the wrong rank.
    if rank is not None and rank % 2 and whole.dtype == "F16":
        values = -values
    return values.tobytes()


@lru_cache(maxsize=2)  # the ranks of a projection are written one after the other
def _values(whole: _Whole) -> NDArray[Any]:
    random = whole.model.random(whole.name)
    if whole.dtype == "I16":
        return np.frombuffer(random.bytes(2 * prod(whole.shape)), "<i2").reshape(whole.shape)
    spread = random.uniform(-1, 1, whole.shape)
    return (whole.scale * (spread + np.copysign(0.5, spread))).astype("<f2")
