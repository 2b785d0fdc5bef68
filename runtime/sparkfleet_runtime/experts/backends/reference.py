"""Plain torch on any device: decode each hit expert to dense matrices, and multiply."""

import threading
from weakref import WeakSet

import torch
from torch import Tensor

from ..packed import PROJECTIONS, PackedExperts
from ..trellis import dense_weight
from .base import Backend, hit_experts, swiglu

CACHE_BYTES = 256 << 20  # of decoded experts, for all layers together

_layers: WeakSet["Reference"] = WeakSet()
_lock = threading.Lock()  # one thread may add a layer while another counts them


class Reference(Backend):
    name = "reference"

    def __init__(self, packed: PackedExperts, limit: float, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is that of all arithmetic; float64 gives the yardstick for other backends."""
        super().__init__(packed, limit)
        self._dtype = dtype
        self._expert_bytes = 3 * packed.hidden * packed.width * dtype.itemsize
        self._decoded: dict[int, list[Tensor]] = {}
        with _lock:
            _layers.add(self)

    def __call__(self, states: Tensor, ids: Tensor, weights: Tensor, out_dtype: torch.dtype) -> Tensor:
        states = states.to(self._dtype)
        out = states.new_zeros(states.shape)
        for expert, tokens, shares in hit_experts(ids, weights.to(self._dtype), self.packed.num_experts):
            gate, up, down = self._dense(expert)
            rows = states.index_select(0, tokens)
            out.index_add_(0, tokens, swiglu(rows @ gate, rows @ up, self.limit) @ down * shares)
        return out.to(out_dtype)

    def _dense(self, expert: int) -> list[Tensor]:
        if expert in self._decoded:
            return self._decoded[expert]
        dense = [dense_weight(*self.packed.projection(expert, p), self._dtype) for p in PROJECTIONS]
        # Nothing is evicted: layers run in a cycle, in which eviction by age drops what is needed next.
        if _cached_bytes() + self._expert_bytes <= CACHE_BYTES:
            if self.packed.device.type == "cuda":  # another stream may be the next to read them
                torch.cuda.current_stream(self.packed.device).synchronize()
            self._decoded[expert] = dense
        return dense


def _cached_bytes() -> int:
    with _lock:
        return sum(len(layer._decoded) * layer._expert_bytes for layer in _layers)
