"""Time the fused backend's gears on this machine's GPU, and keep the fastest of each band."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .backends.fused import Fused
from .fused.plan import BANDS
from .fused.tuning import EVERY, Tuning
from .packed import PackedExperts
from .samples import random_experts, random_inputs

EXPERTS = 288
TOKENS = (1, 12, 64, 200, 512, 2048, 3000, 4096)  # one count from each band, at top-8 of that many experts
_ROUNDS = 9
_MARGIN = 0.97  # a gear must beat the default by more than noise does


class Timing(NamedTuple):
    tuning: Tuning
    rates: tuple[float, ...]  # by band: the bytes that a call must move, in GB/s
    bandwidth: float  # of a large copy, read and written, in GB/s

    def summary(self) -> str:
        one, few = self.rates[:2]
        return (
            f"moves {one:,.0f} GB/s for 1 token and {few:,.0f} for {TOKENS[1]}, which is "
            f"{one / self.bandwidth:.0%} and {few / self.bandwidth:.0%} of the {self.bandwidth:,.0f} GB/s "
            "that this GPU's memory gives"
        )


def time_gears(device: torch.device, width: int) -> Timing:
    """On a slice of a layer of GLM-5.3-Flash, which is many times the size of any L2 cache."""
    packed = random_experts(4096, width, (2, 3, 4) * (EXPERTS // 3), device)
    layers = [Fused(packed, 10.0, tuning) for tuning in EVERY]
    gears, rates = [], []
    with torch.cuda.device(device):
        for band, tokens in zip(BANDS, TOKENS, strict=True):
            calls = [random_inputs(packed, tokens, seed=seed) for seed in range(max(2, 48 // tokens))]
            seconds = _least_seconds([_captured(layer, calls).replay for layer in layers])
            best = winner(seconds)
            gears.append(band.gears[best])
            rates.append(sum(least_bytes(packed, ids) for _, ids, _ in calls) / seconds[best] / 1e9)
        source, target = packed.trellis.chunk(2)
        (copying,) = _least_seconds([partial(target.copy_, source)])
    return Timing(tuple(gears), tuple(rates), packed.trellis.nbytes / copying / 1e9)


def winner(seconds: Sequence[float]) -> int:
    """The index of the gear to keep, where the first is the default."""
    return seconds.index(min(seconds)) if min(seconds) < _MARGIN * seconds[0] else 0


def least_bytes(packed: PackedExperts, ids: Tensor) -> int:
    """The hit experts' weights and scales, and the input and the output in 16 bits."""
    hit = set(ids.flatten().tolist()) & set(range(packed.num_experts))
    return sum(packed.select(expert, expert + 1).nbytes for expert in hit) + 4 * len(ids) * packed.hidden


def _captured(layer: Fused, calls: Sequence[tuple[Tensor, Tensor, Tensor]]) -> torch.cuda.CUDAGraph:
    layer(*calls[0], torch.float16)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for inputs in calls:
            layer(*inputs, torch.float16)
    return graph


def _least_seconds(works: Sequence[Callable[[], object]]) -> list[float]:
    """A model may be serving meanwhile. So the works alternate, and each counts with its best round."""
    rounds = [[_seconds(work) for work in works] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _seconds(work: Callable[[], object]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1000
