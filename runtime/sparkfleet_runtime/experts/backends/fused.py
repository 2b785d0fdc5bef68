"""Our own kernels, for any mix of K2, K3 and K4."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ..fused import library
from ..fused.plan import MAX_WIDTH, Plan, Sizes, band_of, most_slots, plan, scratch_bytes
from ..fused.tuning import Tuning, from_environment
from ..packed import PROJECTIONS, PackedExperts
from .base import Backend
from .ranges import as_half

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)  # as Dtype in call.cuh
_ALIGNMENT = 16  # of the kernels' copies, in bytes
_CACHE_LINE = 128


class Fused(Backend):
    name = "fused"
    capturable = True

    def __init__(self, packed: PackedExperts, limit: float, tuning: Tuning | None = None) -> None:
        super().__init__(packed, limit)
        if others := {bits for expert in packed.k for bits in expert} - {2, 3, 4}:
            raise InputError(f"The fused backend decodes K2, K3 and K4, not K{min(others)}. Use another.")
        if packed.width > MAX_WIDTH:
            raise InputError(
                f"Experts are {packed.width} wide on a rank. The fused backend takes {MAX_WIDTH} at most, "
                "so use another."
            )
        self._tuning = tuning or from_environment(packed.width)
        self._matrices = _matrices(packed)
        self._layer = library.Call(
            trellis=packed.trellis.data_ptr(),
            scales=packed.scales.data_ptr(),
            matrices=self._matrices.data_ptr(),
            experts=packed.num_experts,
            hidden=packed.hidden,
            width=packed.width,
            limit=limit,
        )

    @classmethod
    def obstacle(cls, device: torch.device) -> str | None:
        if device.type != "cuda":
            return f"it needs a CUDA device, not {device.type}"
        if not library.path().exists():
            return "its kernels are not built (python -m sparkfleet_runtime.experts.fused.build does that)"
        try:
            library.load()
        except OSError as error:
            return f"its kernels do not load ({error})"
        return None

    def __call__(self, states: Tensor, ids: Tensor, weights: Tensor, out_dtype: torch.dtype) -> Tensor:
        slots = most_slots(self.packed.width)
        if not (tokens := slots // ids.shape[1]):
            raise InputError(f"top_k is {ids.shape[1]}. The fused backend takes {slots} at most.")
        out = states.new_empty(states.shape, dtype=out_dtype)
        tensors = (states, ids.contiguous(), weights.float().contiguous(), out)
        with torch.cuda.device(states.device):
            if len(states) <= tokens:
                self._run(*tensors)
            else:
                for part in zip(*(torch.split(tensor, tokens) for tensor in tensors), strict=True):
                    self._run(*part)
        return out

    def _run(self, states: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        call = library.Call.from_buffer_copy(self._layer)
        if states.dtype == torch.float32:
            states, prescales = as_half(states)
            call.prescales = prescales.data_ptr()
        states = states.contiguous()
        if states.data_ptr() % _ALIGNMENT:
            states = states.clone()
        call.states, call.ids, call.weights, call.out = (t.data_ptr() for t in (states, ids, weights, out))
        call.tokens, call.top_k = ids.shape
        call.long_ids = ids.dtype == torch.int64
        call.states_dtype, call.out_dtype = _DTYPES.index(states.dtype), _DTYPES.index(out.dtype)

        sizes = Sizes(call.tokens, call.top_k, call.experts, call.hidden, call.width)
        chosen = plan(self._tuning[band_of(sizes.slots, sizes.experts)], sizes)
        needs = scratch_bytes(chosen, sizes)
        *starts, end = accumulate((size + -size % _CACHE_LINE for size in needs.values()), initial=0)
        scratch = _scratch(end, states.device)
        for name, start in zip(needs, starts, strict=True):
            setattr(call, name, scratch.data_ptr() + start)

        stream = torch.cuda.current_stream().cuda_stream
        for symbol in _kernels(call, chosen):
            library.launch(symbol, call, stream)


def _scratch(size: int, device: torch.device) -> Tensor:
    """Each call has its own. torch hands it out again only to later work of the same stream or graph pool."""
    return torch.empty(size, dtype=torch.uint8, device=device)


def _kernels(call: library.Call, chosen: Plan) -> Iterator[str]:
    """Sets `call` up for each kernel in turn, and names it."""
    gear, direct = chosen.gear, chosen.gear.down.direct
    call.routed, call.batch_count, call.batch_groups = chosen.routed, chosen.batch_count, gear.down.groups
    call.splits, call.split_stages, call.passes = chosen.splits, chosen.split_stages, gear.passes
    call.columns, call.together = chosen.columns, gear.together
    call.reuse_batches, call.warm_batches = chosen.reuse_batches, chosen.warm_batches
    if chosen.routed:
        yield "launch_route"
    if direct:
        yield "launch_mark_reuse"
    yield gear.gate_up.symbol
    yield "launch_open_sums" if direct else "launch_activate"
    for first in range(0, call.hidden, chosen.columns):
        call.first_column, call.columns = first, min(chosen.columns, call.hidden - first)
        call.backwards = not call.backwards
        yield gear.down.symbol
        yield "launch_close_sums" if direct else "launch_combine"


def _matrices(packed: PackedExperts) -> Tensor:
    """The table that Call::matrices points to, as bytes."""
    largest = torch.stack([packed.svh(p).abs().amax(dim=1) for p in PROJECTIONS], dim=1)
    table = np.empty(largest.numel(), library.MATRIX)
    table["offset"] = [offset * packed.trellis.itemsize for offset in packed.offsets[:-1]]
    table["k"] = [bits for expert in packed.k for bits in expert]
    table["largest_svh"] = largest.flatten().tolist()
    return torch.from_numpy(table.view(np.uint8)).to(packed.device)
