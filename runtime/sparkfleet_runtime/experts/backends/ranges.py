"""Bring rows of any size into fp16, in which the kernels multiply."""

import math

import torch
from torch import Tensor

from ..packed import GATE, UP, PackedExperts

_BITS = 5  # a row's largest entry ends just under 2**5, which leaves its products room on both sides
_WEIGHT_RMS = 1.25


def as_half(rows: Tensor) -> tuple[Tensor, Tensor]:
    """fp16 rows, and the fp32 factors [rows, 1] by which they were divided: powers of two, so at no loss."""
    largest = rows.abs().amax(dim=1, keepdim=True).float()
    factors = torch.frexp(largest).exponent.sub(_BITS).clamp(-126, 126).float().exp2()
    return (rows / factors).half(), factors


class Ceiling:
    """For kernels that hold the activation, so that no factor can be put back before it.

    A row that would overflow is scaled down. It is so large that under a limit nearly all of its gate and up
    still saturate. With no limit, SwiGLU grows there with the square of its input, which is undone.
    """

    def __init__(self, packed: PackedExperts, limit: float) -> None:
        self._clamped = math.isfinite(limit)
        # Standard deviations of gate and up: that which may overflow, and that which such a row is given.
        self._most, self._lowered = (8192.0, 8192.0) if self._clamped else (256.0, 64.0)
        suh = torch.cat([packed.suh(GATE), packed.suh(UP)]).abs().amax(dim=0).float()
        svh = max(1.0, *(float(packed.svh(p).abs().max()) for p in (GATE, UP)))
        # The floor keeps the states themselves in range.
        self._gains = (suh * _WEIGHT_RMS * svh).clamp(min=self._most / 2**15)

    def lower(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """fp16 states, and the factors [tokens, 1] by which they were divided."""
        spread = torch.linalg.vector_norm(states * self._gains, dim=1, keepdim=True, dtype=torch.float64)
        factors = torch.where(spread > self._most, spread / self._lowered, 1).float()
        return (states / factors).half(), factors

    def restore(self, out: Tensor, factors: Tensor) -> Tensor:
        return out if self._clamped else out * factors * factors
