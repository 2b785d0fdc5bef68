"""Reads one routed layer: finds each expert's tensors through the index, or else through the sidecars."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkfleet_runtime.artifact.config import CONFIG, Config
from sparkfleet_runtime.artifact.contents import FolderContents
from sparkfleet_runtime.artifact.files import AGAIN, ArtifactError, collecting, exists, inside
from sparkfleet_runtime.artifact.index import INDEX, Index, Locations, expert_prefix
from sparkfleet_runtime.artifact.listings import (
    BITMAP,
    bitmap_tiers,
    name_experts,
    no_sidecars,
    sidecar_files,
)
from sparkfleet_runtime.artifact.packed import Expert, RankExperts
from sparkfleet_runtime.artifact.shard import Stored, read_header
from sparkfleet_runtime.artifact.tensors import PROJECTIONS, LayerTensors, Part


@dataclass
class LayerReader:
    """Notes every problem and goes on, so that the check can list what the loader stops at."""

    root: Path
    config: Config
    index: Index | None
    bitmap: dict[str, Any] | None  # if the tensors must agree with it
    layer: int

    def __post_init__(self) -> None:
        self.problems: list[str] = []
        self._headers: dict[str, dict[str, Stored]] = {}

    def read(self, rank: int = 0, size: int = 1) -> list[RankExperts]:
        """The slices of one of `size` ranks, or nothing if there are problems. A lone rank holds all."""
        tiers = {}
        if self.bitmap is not None:
            with collecting(self.problems):
                tiers = bitmap_tiers(self.bitmap, self.layer, self.config.num_experts, self.problems)
        locations = self._through_index(self.index) if self.index else self._through_sidecars()

        found: list[RankExperts] = []
        with collecting(self.problems):
            if locations:
                tensors = LayerTensors(self.root, self.config, self.layer, locations, self._headers)
                for part in tensors.parts(rank, size):
                    found.append(self._slice(tensors, sorted(locations), rank, part, tiers))
        if found and not self.problems and not self.index:
            source = BITMAP if self.bitmap is not None else CONFIG
            if problem := k4_problem(found[0], self.config, source):
                self.problems.append(problem)
        return [] if self.problems else found

    def _through_index(self, index: Index) -> Locations:
        """Only what the index names is ever read, which keeps shadow copies out."""
        indexed, count = index.experts[self.layer], self.config.num_experts
        if missing := [expert for expert in range(count) if expert not in indexed]:
            self._note(INDEX, missing, "is missing")
        if extra := sorted(expert for expert in indexed if expert >= count):
            self._note(INDEX, extra, f"is not one of 0 to {count - 1}")
        files = {expert: set(indexed[expert].values()) for expert in range(count) if expert in indexed}
        self._open(files)
        readable = [expert for expert in files if files[expert] <= self._headers.keys()]
        return {expert: indexed[expert] for expert in readable}

    def _through_sidecars(self) -> Locations:
        listed = {}
        with collecting(self.problems):
            contents = FolderContents(self.root)
            count = self.config.num_experts
            listed = sidecar_files(contents.files, contents.read, self.layer, count, self.problems)
        # The check comes here with an index that it could not read too, and has said so.
        if not listed and not self.problems and not exists(self.root, INDEX):
            self.problems.append(no_sidecars(self.layer))
        self._open({expert: {file} for expert, file in listed.items()})
        prefixes = {expert_prefix(self.layer, expert): expert for expert in listed}
        locations: Locations = defaultdict(dict)
        for file, header in self._headers.items():
            for name in header:
                tail = name.partition(".mlp.experts.")[2].partition(".")[2]
                expert = prefixes.get(name.removesuffix(tail))
                # A copy in another file than the sidecars name is a shadow.
                if expert is not None and listed[expert] == file:
                    locations[expert][tail] = file
        for file in self._headers:
            if absent := [expert for expert in listed if listed[expert] == file and expert not in locations]:
                self._note(file, absent, "is missing, though the sidecar lists it")
        return dict(locations)

    def _open(self, files: dict[int, set[str]]) -> None:
        held = defaultdict(list)
        for expert in sorted(files):
            for file in files[expert]:
                held[file].append(expert)
        for file, experts in sorted(held.items()):
            try:
                self._headers[file] = read_header(self.root, inside(file, INDEX))
            except ArtifactError as error:
                self.problems.append(f"{error} It should hold {name_experts(self.layer, experts)}.")

    def _slice(
        self, tensors: LayerTensors, ids: list[int], rank: int, part: Part, tiers: dict[int, int]
    ) -> RankExperts:
        experts = []
        for expert in ids:
            try:
                gate, up, down = (tensors.projection(expert, p, part, tiers.get(expert)) for p in PROJECTIONS)
                experts.append(Expert(gate, up, down))
            except ArtifactError as error:
                self.problems.append(str(error))
        return RankExperts(self.layer, rank, self.config.hidden_size, part.stop - part.start, tuple(experts))

    def _note(self, source: str, experts: list[int], what: str) -> None:
        self.problems.append(f"{source}: {name_experts(self.layer, experts)} {what}. {AGAIN}")


def k4_problem(experts: RankExperts, config: Config, source: str) -> str | None:
    found = sum(all(projection.k == 4 for projection in expert) for expert in experts)
    if config.k4_count in (None, found):
        return None
    declared = f"{config.k4_source} {config.k4_count}"
    return f"{source}: layer {experts.layer} has {found} K4 experts, {declared}. {AGAIN}"
