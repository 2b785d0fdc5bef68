"""Where one rank's packed experts lie on disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import NamedTuple


class Cut(NamedTuple):
    """A rank's part of a stored tensor: `start:stop` along `axis`."""

    axis: int
    start: int
    stop: int


class Span(NamedTuple):
    """A tensor as stored, in 16-bit items. If `cut` is set, only that part of it is this rank's."""

    file: Path
    offset: int  # from the start of the file
    length: int
    shape: tuple[int, ...]
    cut: Cut | None = None

    @property
    def rank_shape(self) -> tuple[int, ...]:
        if self.cut is None:
            return self.shape
        axis, start, stop = self.cut
        return (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])

    @property
    def rank_bytes(self) -> int:
        return self.length if self.cut is None else 2 * prod(self.rank_shape)

    def runs(self) -> Iterator[tuple[int, int]]:
        """(offset, length) of this rank's bytes. Joined in order, they are a tensor of `rank_shape`."""
        axis, start, stop = self.cut or (0, 0, self.shape[0])
        step = 2 * prod(self.shape[axis + 1 :])
        for row in range(self.offset, self.offset + self.length, step * self.shape[axis]):
            yield row + start * step, (stop - start) * step


class Projection(NamedTuple):
    k: int
    trellis: Span  # int16 [in / 16, out / 16, 16 k]
    suh: Span  # float16 [in]
    svh: Span  # float16 [out]


class Expert(NamedTuple):
    gate: Projection  # hidden -> width
    up: Projection  # hidden -> width
    down: Projection  # width -> hidden


@dataclass(frozen=True)
class RankExperts:
    """One slice of every expert of a layer: a stored one, or a cut."""

    layer: int
    rank: int
    hidden_size: int
    width: int  # of the slice
    experts: tuple[Expert, ...]  # by expert id

    def __len__(self) -> int:
        return len(self.experts)

    def __iter__(self) -> Iterator[Expert]:
        return iter(self.experts)

    def __getitem__(self, expert: int) -> Expert:
        return self.experts[expert]

    def spans(self) -> Iterator[Span]:
        for expert in self.experts:
            for projection in expert:
                yield from (projection.trellis, projection.suh, projection.svh)

    @property
    def rank_bytes(self) -> int:
        return sum(span.rank_bytes for span in self.spans())
