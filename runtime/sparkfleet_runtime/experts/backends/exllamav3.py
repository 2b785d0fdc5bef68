"""exllamav3's fused MoE kernels, one launch per K tier.

`exl3_moe_coop` serves few tokens, with the tiers side by side on their own streams. `exl3_moe` serves
the rest. Their arguments are positional.
"""

from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..packed import GATE, UP, PackedExperts
from . import library
from .base import Backend
from .ranges import Ceiling
from .tiers import Tables, Tier, Tiers
from .turns import turn

COOP_SLOTS = 256  # the most (token, expert) pairs that exl3_moe_coop takes
COOP_TOKENS = 32
COOP_LAUNCHES = 2  # past this many launches a tier, exl3_moe is faster
LANES = 3
BATCH_ROWS = 128  # exl3_moe silently skips an expert with more rows than its scratch holds
_SILU = 0
_MCG = (True, False)  # mcg, not mul1


class _Scratch:
    """Working memory for all layers of one shape, which take turns."""

    def __init__(self, device: torch.device, hidden: int, width: int) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        groups = library.extension().exl3_moe_max_concurrency(device.index)
        self.moe = [zeros(groups, BATCH_ROWS, size) for size in (hidden, hidden, width, width)]
        counters = (COOP_SLOTS * width + COOP_TOKENS * hidden) // 128 + 2 * COOP_SLOTS + 3
        self.coop = [
            [
                *(zeros(COOP_SLOTS, size) for size in (hidden, hidden, width, width, width)),
                zeros(COOP_SLOTS, hidden, dtype=torch.float32),
                zeros(counters, dtype=torch.int32),
            ]
            for _ in range(LANES)
        ]
        self.streams = [torch.cuda.Stream(device) for _ in range(LANES - 1)]  # type: ignore[no-untyped-call]


_scratches: WeakValueDictionary[tuple[torch.device, int, int], _Scratch] = WeakValueDictionary()


class ExLlamaV3(Backend):
    name = "exllamav3"
    capturable = True

    def __init__(self, packed: PackedExperts, limit: float) -> None:
        super().__init__(packed, limit)
        self._kernels = library.extension()
        self._tiers = Tiers(packed)
        self._tables = Tables(packed, self._tiers.order, limit)
        self._ceiling = Ceiling(packed, limit)
        self._pointers = {t: self._tables.pointers[:, t.start : t.stop].unbind() for t in self._tiers.all}
        self._coop_fits = all(tier.k[GATE] == tier.k[UP] for tier in self._tiers.all)
        shape = (packed.device, packed.hidden, packed.width)
        self._scratch = _scratches[shape] = _scratches.get(shape) or _Scratch(*shape)
        self._warm_up()

    @classmethod
    def obstacle(cls, device: torch.device) -> str | None:
        return library.missing(device, "exl3_moe", "exl3_moe_coop")

    def __call__(self, states: Tensor, ids: Tensor, weights: Tensor, out_dtype: torch.dtype) -> Tensor:
        states, factors = self._ceiling.lower(states)
        inputs = (states.contiguous(), self._tiers.positions(ids), weights.half().contiguous())
        chunk = min(COOP_TOKENS, COOP_SLOTS // ids.shape[1]) if self._coop_fits else 0
        with turn(states.device):
            out = self._moe(*inputs) if len(states) > COOP_LAUNCHES * chunk else self._coop(*inputs, chunk)
        return self._ceiling.restore(out, factors).to(out_dtype)

    def _warm_up(self) -> None:
        """The library allocates its locks on first use, which must not fall inside a graph's capture."""
        states = self.packed.scales.new_zeros(1, self.packed.hidden)
        with turn(states.device):
            self._moe(states, states.new_zeros(1, 1, dtype=torch.int64), states.new_zeros(1, 1))

    def _coop(self, states: Tensor, positions: Tensor, weights: Tensor, chunk: int) -> Tensor:
        tiers, main = self._tiers.all, torch.cuda.current_stream(states.device)
        sides = self._scratch.streams[: len(tiers) - 1]
        partial = states.new_empty((len(tiers), *states.shape), dtype=torch.float32)
        for side in sides:
            side.wait_stream(main)
        for lane, stream in enumerate((main, *sides)):
            with torch.cuda.stream(stream):
                for index in range(lane, len(tiers), LANES):
                    parts = (torch.split(t, chunk) for t in (states, positions, weights, partial[index]))
                    for part in zip(*parts, strict=True):
                        self._launch_coop(tiers[index], lane, *part)
        for side in sides:
            main.wait_stream(side)
        return partial.sum(dim=0)

    def _launch_coop(
        self, tier: Tier, lane: int, states: Tensor, positions: Tensor, weights: Tensor, out: Tensor
    ) -> None:
        self._kernels.exl3_moe_coop(
            *(states, positions, weights, tier.start, tier.stop, self.packed.hidden),
            *self._pointers[tier],
            *(None, None, None),  # biases
            *(*tier.k, *_MCG, _SILU, self._tables.limit, True),  # True: gated
            *self._scratch.coop[lane],
            *(out, None, None),  # no shared expert
        )

    def _moe(self, states: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
        """Each batch of rows passes for an expert of its own, so a busy expert also spreads over the GPU."""
        batches = self._tiers.batches(positions, BATCH_ROWS)
        tokens, shares = batches.slots // positions.shape[1], weights.flatten()[batches.slots]
        pointers = self._tables.pointers[:, batches.positions]  # [9, tiers, batches]
        out = torch.zeros_like(states, dtype=torch.float32)
        for index, tier in enumerate(self._tiers.all):
            self._kernels.exl3_moe(
                *(states, out, batches.rows[index], tokens[index], shares[index]),
                *self._scratch.moe,
                *(_SILU, *tier.k),
                *pointers[:, index, :-1],  # the kernel ignores the last count
                *(*_MCG, *_MCG, *_MCG, self._tables.limit),
                *(-1, None, None),  # the number of hit experts is unknown; results add straight into `out`
                *(1, BATCH_ROWS, 16),  # take batches of every size, in tiles of 16 rows
            )
        return out
