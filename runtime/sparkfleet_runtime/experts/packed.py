"""The packed form of a layer's experts, from which every backend is built."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .trellis import TILE

GATE, UP, DOWN = PROJECTIONS = range(3)

Triple = tuple[int, int, int]  # gate, up, down


class Projection(NamedTuple):
    """One EXL3 matrix, as views of the packed buffers."""

    trellis: Tensor  # int16 [in/16, out/16, 16K]
    suh: Tensor  # fp16 [in]
    svh: Tensor  # fp16 [out]


@dataclass(frozen=True, eq=False)
class PackedExperts:
    """One slice of a layer's experts, in two buffers.

    Trellises lie in order of expert, then projection, as stored. `hidden` and `width` are multiples
    of 128, so each starts a multiple of 2 KiB into the buffer.
    """

    hidden: int
    width: int  # of the slice
    k: tuple[Triple, ...]  # bits per weight, by expert
    offsets: tuple[int, ...]  # [3 * experts + 1], into `trellis`, in elements
    trellis: Tensor  # int16, flat
    scales: Tensor  # fp16 [experts, 3, hidden + width]: suh, then svh

    @classmethod
    def empty(cls, hidden: int, width: int, k: Sequence[Triple], device: torch.device | str) -> Self:
        sizes = (hidden * width * bits // 16 for expert in k for bits in expert)
        offsets = tuple(accumulate(sizes, initial=0))
        if torch.device(device).type == "cpu":  # numpy asks for huge pages, which are quicker to fill
            trellis = torch.from_numpy(np.empty(offsets[-1], np.int16))
        else:
            trellis = torch.empty(offsets[-1], dtype=torch.int16, device=device)
        scales = torch.empty(len(k), 3, hidden + width, dtype=torch.float16, device=device)
        return cls(hidden, width, tuple(k), offsets, trellis, scales)

    @property
    def num_experts(self) -> int:
        return len(self.k)

    @property
    def device(self) -> torch.device:
        return self.trellis.device

    @property
    def nbytes(self) -> int:
        return self.trellis.nbytes + self.scales.nbytes

    def features(self, projection: int) -> tuple[int, int]:
        """The matrix's (in, out)."""
        return (self.width, self.hidden) if projection == DOWN else (self.hidden, self.width)

    def suh(self, projection: int) -> Tensor:
        """fp16 [experts, in]"""
        return self.scales[:, projection, : self.features(projection)[0]]

    def svh(self, projection: int) -> Tensor:
        """fp16 [experts, out]"""
        return self.scales[:, projection, self.features(projection)[0] :]

    def projection(self, expert: int, projection: int) -> Projection:
        inputs, outputs = self.features(projection)
        index = 3 * expert + projection
        trellis = self.trellis[self.offsets[index] : self.offsets[index + 1]]
        scales = self.scales[expert, projection]
        return Projection(trellis.view(inputs // TILE, outputs // TILE, -1), scales[:inputs], scales[inputs:])

    def select(self, start: int, stop: int) -> Self:
        """A view of these experts alone."""
        offsets = self.offsets[3 * start : 3 * stop + 1]
        return replace(
            self,
            k=self.k[start:stop],
            offsets=tuple(offset - offsets[0] for offset in offsets),
            trellis=self.trellis[offsets[0] : offsets[-1]],
            scales=self.scales[start:stop],
        )

    def to(self, device: torch.device | str) -> Self:
        return replace(self, trellis=self.trellis.to(device), scales=self.scales.to(device))
