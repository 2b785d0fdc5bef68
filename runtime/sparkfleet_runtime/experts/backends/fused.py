"""Our own kernels, for any mix of K2, K3 and K4: route, gate and up, activate, down, combine."""

from collections.abc import Iterator
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ...errors import InputError
from ..fused import library
from ..fused.plan import PRODUCT_ENTRIES, most_slots, plan
from ..packed import PackedExperts
from .base import Backend

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)  # as Dtype in call.cuh
_ALIGNMENT = 16  # of the kernels' copies, in bytes


class _Scratch:
    """Working memory for all layers of one width, which must therefore run one after another."""

    def __init__(self, device: torch.device, width: int) -> None:
        self.slots = most_slots(width)
        self.buffers = {
            "batches": torch.zeros(self.slots, 4, dtype=torch.int32, device=device),
            "order": torch.zeros(self.slots, dtype=torch.int16, device=device),
            "products": torch.zeros(PRODUCT_ENTRIES, dtype=torch.float16, device=device),
            "inner": torch.zeros(self.slots, width, dtype=torch.float16, device=device),
        }


_scratches: WeakValueDictionary[tuple[torch.device, int], _Scratch] = WeakValueDictionary()


class Fused(Backend):
    name = "fused"
    capturable = True

    def __init__(self, packed: PackedExperts, limit: float) -> None:
        super().__init__(packed, limit)
        k = [bits for expert in packed.k for bits in expert]
        if others := set(k) - {2, 3, 4}:
            raise InputError(f"The fused backend decodes K2, K3 and K4, not K{min(others)}. Use another.")
        starts = [offset * packed.trellis.itemsize for offset in packed.offsets[:-1]]
        self._matrices = torch.tensor([*zip(starts, k, strict=True)], dtype=torch.int64, device=packed.device)
        key = (packed.device, packed.width)
        self._scratch = _scratches[key] = _scratches.get(key) or _Scratch(*key)
        buffers = {"trellis": packed.trellis, "scales": packed.scales, "matrices": self._matrices}
        self._layer = library.Call(
            **{name: tensor.data_ptr() for name, tensor in (buffers | self._scratch.buffers).items()},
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
        states = (states.half() if states.dtype == torch.float32 else states).contiguous()
        if states.data_ptr() % _ALIGNMENT:
            states = states.clone()
        out = torch.empty_like(states, dtype=out_dtype)
        tensors = (states, ids.contiguous(), weights.float().contiguous(), out)
        if not (tokens := self._scratch.slots // ids.shape[1]):
            raise InputError(
                f"top_k is {ids.shape[1]}. The fused backend takes {self._scratch.slots} at most."
            )
        with torch.cuda.device(states.device):
            if len(states) <= tokens:
                self._run(*tensors)
            else:
                for part in zip(*(torch.split(tensor, tokens) for tensor in tensors), strict=True):
                    self._run(*part)
        return out

    def _run(self, states: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        call, stream = library.Call.from_buffer_copy(self._layer), torch.cuda.current_stream().cuda_stream
        call.states, call.ids, call.weights, call.out = (t.data_ptr() for t in (states, ids, weights, out))
        call.tokens, call.top_k = ids.shape
        call.long_ids = ids.dtype == torch.int64
        call.states_dtype, call.out_dtype = _DTYPES.index(states.dtype), _DTYPES.index(out.dtype)
        for symbol in _kernels(call):
            library.launch(symbol, call, stream)


def _kernels(call: library.Call) -> Iterator[str]:
    """Sets `call` up for each kernel in turn, and names it."""
    chosen = plan(call.tokens * call.top_k, call.experts, call.hidden, call.width)
    gear = chosen.gear
    call.routed, call.batch_count, call.batch_groups = chosen.routed, chosen.batch_count, gear.down.groups
    call.splits, call.split_stages, call.passes = chosen.splits, chosen.split_stages, gear.passes
    if chosen.routed:
        yield "launch_route"
    yield gear.gate_up.symbol
    yield "launch_activate"
    for first in range(0, call.hidden, chosen.columns):
        call.first_column, call.columns = first, min(chosen.columns, call.hidden - first)
        yield gear.down.symbol
        yield "launch_combine"
