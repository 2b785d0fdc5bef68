"""Present a mixed-K layer to kernels that take one K a launch. Nothing here waits for the device."""

import math
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ..packed import DOWN, PROJECTIONS, UP, PackedExperts, Triple


class Tier(NamedTuple):
    """The experts at positions [start, stop), which share their K."""

    k: Triple
    start: int
    stop: int


class Batches(NamedTuple):
    """A call's rows, sorted by expert and cut into batches; the first dimension is the tier."""

    rows: Tensor  # [tiers, batches]: rows in each batch; a tier's last batch is always empty
    positions: Tensor  # [tiers, batches]: the expert of each
    slots: Tensor  # [tiers, tokens * top_k]: the flat routing index of each row, batch after batch


class Tiers:
    """Experts sorted by K. An expert's place in that order is its position."""

    def __init__(self, packed: PackedExperts) -> None:
        count, device = packed.num_experts, packed.device
        self.order = sorted(range(count), key=packed.k.__getitem__)
        self.all: list[Tier] = []
        for k, experts in groupby(self.order, key=packed.k.__getitem__):
            start = self.all[-1].stop if self.all else 0
            self.all.append(Tier(k, start, start + len(list(experts))))
        self._positions = torch.tensor([*self.order, count], device="cpu").argsort().to(device)
        self._starts = torch.tensor([[tier.start] for tier in self.all], device=device)
        self._stops = torch.tensor([[tier.stop] for tier in self.all], device=device)

    def positions(self, ids: Tensor) -> Tensor:
        """Ids that name no expert get the position after the last, which is in no tier."""
        return self._positions[ids.clamp(-1, len(self.order))].contiguous()

    def batches(self, positions: Tensor, capacity: int) -> Batches:
        """An expert with more than `capacity` rows gets several batches, so that any routing fits."""
        flat, experts = positions.flatten(), len(self.order)
        counts = flat.new_zeros(experts + 1).scatter_add_(0, flat, torch.ones_like(flat))
        needed = (counts + (capacity - 1)) // capacity
        ends = needed.cumsum(0)
        firsts = ends - needed
        most = max(tier.stop - tier.start for tier in self.all) + len(flat) // capacity
        batch = firsts[self._starts] + torch.arange(most + 1, device=flat.device)
        owner = torch.searchsorted(ends[:experts], batch, right=True)
        rows = (counts[owner] - (batch - firsts[owner]) * capacity).clamp_(max=capacity)
        row = (counts.cumsum(0) - counts)[self._starts] + torch.arange(len(flat), device=flat.device)
        slots = flat.int().argsort()[row.clamp_(max=len(flat) - 1)]
        return Batches(rows * (owner < self._stops), owner.clamp_(max=experts - 1), slots)


class Tables:
    """The weights' addresses as exllamav3's MoE kernels take them, and the limit to pass along.

    Those kernels compute min(silu(gate), a) * clip(up, -a, a). With a = silu(limit), the first factor
    is our silu(min(gate, limit)). Scaling `up` by a / limit makes the second one clip where ours does,
    and down's input scales undo that.
    """

    def __init__(self, packed: PackedExperts, order: list[int], limit: float) -> None:
        ratio = 1 / (1 + math.exp(-limit))
        self.limit = limit * ratio if math.isfinite(limit) else 0.0  # to the kernels, 0 is no limit
        self.up_svh = (packed.svh(UP).float() * ratio).half()
        self.down_suh = (packed.suh(DOWN).float() / ratio).half()
        addresses = []
        for p in PROJECTIONS:
            addresses += [
                [packed.trellis.data_ptr() + 2 * packed.offsets[3 * expert + p] for expert in order],
                _rows(self.down_suh if p == DOWN else packed.suh(p), order),
                _rows(self.up_svh if p == UP else packed.svh(p), order),
            ]
        # [9, positions]: trellis, suh and svh of gate, of up and of down
        self.pointers = torch.tensor(addresses, dtype=torch.int64, device=packed.device)


def _rows(scales: Tensor, order: list[int]) -> list[int]:
    return [scales.data_ptr() + 2 * scales.stride(0) * expert for expert in order]
