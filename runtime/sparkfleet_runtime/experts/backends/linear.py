"""The per-expert loop over exllamav3's LinearEXL3: slow, but it asks little of the library."""

from typing import Any

import torch
from torch import Tensor

from ..packed import PROJECTIONS, PackedExperts
from ..trellis import MCG
from . import library
from .base import Backend, hit_experts, swiglu
from .ranges import as_half
from .turns import turn


class Linear(Backend):
    name = "linear"

    def __init__(self, packed: PackedExperts, limit: float) -> None:
        super().__init__(packed, limit)
        self._marker = torch.tensor(MCG - (1 << 32), dtype=torch.int32, device=packed.device)
        self._experts = [[self._linear(e, p) for p in PROJECTIONS] for e in range(packed.num_experts)]

    @classmethod
    def obstacle(cls, device: torch.device) -> str | None:
        return library.missing(device)

    def __call__(self, states: Tensor, ids: Tensor, weights: Tensor, out_dtype: torch.dtype) -> Tensor:
        states, factors = as_half(states)
        out = states.new_zeros(states.shape, dtype=torch.float32)
        with turn(states.device):
            for expert, tokens, shares in hit_experts(ids, weights.float(), self.packed.num_experts):
                gate, up, down = self._experts[expert]
                rows, own = states.index_select(0, tokens).contiguous(), factors[tokens]
                inner = swiglu(gate.forward(rows, {}) * own, up.forward(rows, {}) * own, self.limit)
                inner, inner_factors = as_half(inner)
                out.index_add_(0, tokens, down.forward(inner, {}) * (shares * inner_factors))
        return out.to(out_dtype)

    def _linear(self, expert: int, projection: int) -> Any:
        inputs, outputs = self.packed.features(projection)
        return library.exllamav3("modules.quant").LinearEXL3(
            config=None,
            in_features=inputs,
            out_features=outputs,
            mcg=self._marker,
            out_dtype=torch.float16,
            key=f"experts.{expert}.{projection}",
            **self.packed.projection(expert, projection)._asdict(),
        )
