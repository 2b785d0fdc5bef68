"""An EXL3 artifact's bitmap and sidecars. Beside an index they are not needed, and only give warnings."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from sparkfleet_runtime.artifact.config import CONFIG, QUANTIZATION_CONFIG, Config, parse_config
from sparkfleet_runtime.artifact.contents import Contents
from sparkfleet_runtime.artifact.files import ArtifactError, as_warning, collecting, parse_object
from sparkfleet_runtime.artifact.index import INDEX, Index
from sparkfleet_runtime.artifact.layer import k4_problem
from sparkfleet_runtime.artifact.listings import (
    BITMAP,
    bitmap_tiers,
    declared_failure,
    name_experts,
    no_sidecars,
    sidecar_files,
    state_problem,
)
from sparkfleet_runtime.artifact.packed import RankExperts

_UNUSED = "The index and the shards' headers are used instead."


def bitmap_failure(contents: Contents) -> str | None:
    """The one thing in such a bitmap that refuses an artifact. A plan sees it before any download."""
    with suppress(ArtifactError):
        return declared_failure(contents.optional(BITMAP), BITMAP)
    return None


def check_records(contents: Contents, problems: list[str], warnings: list[str]) -> None:
    """What can be said of them, and of the manifest, before the shards are at hand."""
    problems.extend(filter(None, [contents.published.failure, bitmap_failure(contents)]))
    warnings.extend(contents.published.warnings())
    # The loader refuses a key that is there twice.
    top = parse_object(contents.read_bytes(CONFIG), CONFIG, unique=True)
    config = parse_config(top, lambda: contents.optional(QUANTIZATION_CONFIG))
    faults: list[str] = []
    if BITMAP in contents.files:
        with collecting(faults):
            bitmap = parse_object(contents.read_bytes(BITMAP), BITMAP, unique=True)
            if INDEX not in contents.files and (problem := state_problem(bitmap, "its tiers")):
                faults.append(problem)
            for layer in config.moe_layers:
                bitmap_tiers(bitmap, layer, config.num_experts, faults)
    if INDEX in contents.files:
        warnings.extend(as_warning(fault, _UNUSED) for fault in faults[:1])
        return
    with collecting(faults):
        for layer in config.moe_layers:
            if not sidecar_files(contents.files, contents.read, layer, config.num_experts, faults):
                faults.append(no_sidecars(layer))
    problems.extend(faults[:1])


class CrossCheck:
    """Holds the records against each layer that was found sound. It keeps the first fault of each kind."""

    def __init__(self, contents: Contents, config: Config, index: Index) -> None:
        self._contents = contents
        self._config = config
        self._index = index
        self._of_bitmap: list[str] = []
        self._of_sidecars: list[str] = []
        self._of_config: list[str] = []
        self._bitmap: dict[str, Any] | None = None
        if BITMAP in contents.files:
            with collecting(self._of_bitmap):
                self._bitmap = contents.read(BITMAP)

    def add_layer(self, experts: RankExperts) -> None:
        if self._bitmap is not None and not self._of_bitmap:
            with collecting(self._of_bitmap):
                self._compare_tiers(self._bitmap, experts)
        if not self._of_sidecars:
            with collecting(self._of_sidecars):
                self._compare_shards(experts.layer)
        if problem := k4_problem(experts, self._config, CONFIG):
            self._of_config.append(problem)

    def warnings(self) -> Iterator[str]:
        for faults in (self._of_bitmap, self._of_sidecars, self._of_config):
            if faults:
                yield as_warning(faults[0], _UNUSED)

    def _compare_tiers(self, bitmap: dict[str, Any], experts: RankExperts) -> None:
        tiers = bitmap_tiers(bitmap, experts.layer, len(experts), self._of_bitmap)
        for expert, stated in sorted(tiers.items()):
            for projection in experts[expert]:
                if projection.k != stated:
                    name = name_experts(experts.layer, [expert])
                    raise ArtifactError(
                        f"{BITMAP}: {name} has K={stated}, but is packed at K={projection.k}."
                    )

    def _compare_shards(self, layer: int) -> None:
        contents = self._contents
        count = self._config.num_experts
        listed = sidecar_files(contents.files, contents.read, layer, count, self._of_sidecars)
        for expert, shard in sorted(listed.items()):
            files = set(self._index.experts[layer][expert].values())
            if PurePosixPath(shard).name not in {PurePosixPath(file).name for file in files}:
                name = name_experts(layer, [expert])
                raise ArtifactError(f"{INDEX}: {name} is in {min(files)}, the sidecars say {shard}.")
