"""One layer's expert tensors, held against the shapes that EXL3 and the config demand."""

import re
from pathlib import Path
from typing import NamedTuple

from sparkfleet_runtime.artifact.config import USE_SUPPORTED, Config
from sparkfleet_runtime.artifact.files import AGAIN, ArtifactError, UnsupportedArtifact, show
from sparkfleet_runtime.artifact.index import Locations, expert_prefix
from sparkfleet_runtime.artifact.listings import BITMAP, TIERS
from sparkfleet_runtime.artifact.packed import Cut, Projection, Span
from sparkfleet_runtime.artifact.ranks import HADAMARD, STORED_SLICES, size_problem
from sparkfleet_runtime.artifact.shard import Stored

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_TILE = 16
_TAIL = re.compile(r"(?:gate|up|down)_proj\.(?:rank([0-9]{1,3})\.)?(\w+)")
_FIELDS = ("trellis", "suh", "svh", "mcg")
_FOREIGN_FIELDS = {"mul1": "the codebook 'mul1'", "weight": "experts that are not EXL3"}


class Part(NamedTuple):
    """The entries `start:stop` of a stored slice's width. An unsliced expert is one slice."""

    slice: int
    start: int
    stop: int


class LayerTensors:
    def __init__(
        self,
        root: Path,
        config: Config,
        layer: int,
        locations: Locations,
        headers: dict[str, dict[str, Stored]],
    ) -> None:
        self._layer, self._locations, self._headers = layer, locations, headers
        self._paths = {file: root / file for file in headers}
        self._prefixes = {expert: expert_prefix(layer, expert) for expert in locations}
        self._hidden = config.hidden_size
        named = self._count_slices()
        self._slices = STORED_SLICES if named else 1
        self._stored_width = self._slice_width(config.expert_width, named)

    def parts(self, rank: int, size: int) -> list[Part]:
        """What a rank holds of each expert: some whole slices, or a part of one."""
        width = self._stored_width * self._slices
        if problem := size_problem(width, size):
            raise ArtifactError(f"layer {self._layer}: {problem}")
        share = width // size
        first, start = divmod(rank * share, self._stored_width)
        if share < self._stored_width:
            return [Part(first, start, start + share)]
        return [Part(first + index, 0, self._stored_width) for index in range(self._slices // size)]

    def projection(self, expert: int, name: str, part: Part, bitmap_k: int | None) -> Projection:
        stem = f"{name}.rank{part.slice}" if self._slices > 1 else name
        width = self._stored_width
        down = name == "down_proj"
        inputs, outputs = (width, self._hidden) if down else (self._hidden, width)

        k = self._k(expert, stem, bitmap_k)
        trellis = self._span(expert, f"{stem}.trellis", "I16", (inputs // _TILE, outputs // _TILE, _TILE * k))
        suh = self._span(expert, f"{stem}.suh", "F16", (inputs,))
        svh = self._span(expert, f"{stem}.svh", "F16", (outputs,))
        self._find(expert, f"{stem}.mcg")  # a marker: exllamav3 ignores its value too
        _, start, stop = part
        if stop - start == width:
            return Projection(k, trellis, suh, svh)

        # The cut falls between Hadamard runs, so each part is a whole EXL3 matrix.
        trellis = trellis._replace(cut=Cut(0 if down else 1, start // _TILE, stop // _TILE))
        if down:
            return Projection(k, trellis, suh._replace(cut=Cut(0, start, stop)), svh)
        return Projection(k, trellis, suh, svh._replace(cut=Cut(0, start, stop)))

    def _k(self, expert: int, stem: str, bitmap_k: int | None) -> int:
        file, stored = self._find(expert, f"{stem}.trellis")
        if len(stored.shape) != 3:
            raise self._error(file, expert, f"has {stem}.trellis of shape {list(stored.shape)}, not 3 axes")
        k, rest = divmod(stored.shape[2], _TILE)
        if rest or k not in TIERS:
            raise ArtifactError(
                f"{self._where(file, expert)} is packed at K={stored.shape[2] / _TILE:g} in {stem}. "
                "Use an artifact with K of 2, 3 or 4."
            )
        if bitmap_k not in (None, k):
            raise self._error(file, expert, f"is packed at K={k} in {stem}, {BITMAP} says {bitmap_k}")
        return k

    def _span(self, expert: int, tail: str, dtype: str, shape: tuple[int, ...]) -> Span:
        file, stored = self._find(expert, tail)
        if stored.dtype != dtype:
            raise self._error(file, expert, f"has {tail} of dtype {stored.dtype}, expected {dtype}")
        if stored.shape != shape:
            raise self._error(file, expert, f"has {tail} of shape {list(stored.shape)}, expected {[*shape]}")
        return Span(self._paths[file], stored.offset, stored.length, shape)

    def _find(self, expert: int, tail: str) -> tuple[str, Stored]:
        files = self._locations[expert]
        file = files.get(tail)
        stored = self._headers[file].get(self._prefixes[expert] + tail) if file else None
        if file is None or stored is None:
            raise self._error(file or min(files.values()), expert, f"is missing its tensor {tail}")
        return file, stored

    def _count_slices(self) -> int:
        """From the names, as configs misstate it; 0 if unsliced. Refuses tensors of other formats."""
        owners = {tail: expert for expert, files in self._locations.items() for tail in files}
        slices, fields = 0, set()
        for tail, expert in owners.items():
            match = _TAIL.fullmatch(tail)
            if not match or match[2] not in _FIELDS:
                what = _FOREIGN_FIELDS.get(tail.rpartition(".")[2], "such a tensor")
                raise UnsupportedArtifact(
                    f"{self._where(self._locations[expert][tail], expert)} has {show(tail)}: "
                    f"cannot run {what}. {USE_SUPPORTED}"
                )
            slices = max(slices, int(match[1] or -1) + 1)
            fields.add(match[2])
        if "trellis" in fields and "mcg" not in fields:
            raise UnsupportedArtifact(
                f"{self._first()} has no mcg marker: cannot run the codebook '3inst'. {USE_SUPPORTED}"
            )
        return slices

    def _slice_width(self, declared: int | None, slices: int) -> int:
        tail = "gate_proj.rank0.svh" if slices else "gate_proj.svh"
        stored = 0
        if (expert := min((e for e, files in self._locations.items() if tail in files), default=-1)) >= 0:
            stored = self._find(expert, tail)[1].length // 2
        # Fewer slices that fall short of the whole width are missing tensors, not another layout.
        if slices > STORED_SLICES or (0 < slices < STORED_SLICES and stored * slices >= (declared or 0)):
            raise UnsupportedArtifact(
                f"{self._first()} is sliced for TP{slices}, a layout that we do not read. Use an artifact "
                f"that is unsliced or sliced for TP{STORED_SLICES}: both serve other numbers of ranks too."
            )
        width = declared // self._slices if declared else stored
        if not width or width % HADAMARD:
            raise ArtifactError(
                f"{self._first()} is stored {width} wide, expected a multiple of {HADAMARD}. {AGAIN}"
            )
        return width

    def _first(self) -> str:
        expert = min(self._locations)
        return self._where(min(self._locations[expert].values()), expert)

    def _where(self, file: str, expert: int) -> str:
        return f"{file}: layer {self._layer} expert {expert}"

    def _error(self, file: str, expert: int, what: str) -> ArtifactError:
        return ArtifactError(f"{self._where(file, expert)} {what}. {AGAIN}")
