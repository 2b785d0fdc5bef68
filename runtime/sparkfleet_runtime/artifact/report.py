"""The check of a whole artifact: every problem, or else its tiers and sizes."""

import gc
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from sparkfleet_runtime.artifact import glm
from sparkfleet_runtime.artifact.config import CONFIG
from sparkfleet_runtime.artifact.contents import FolderContents
from sparkfleet_runtime.artifact.edits import find_edits
from sparkfleet_runtime.artifact.files import AGAIN, ArtifactError, collecting, exists
from sparkfleet_runtime.artifact.folder import Artifact, require_folder
from sparkfleet_runtime.artifact.footprint import Footprint
from sparkfleet_runtime.artifact.index import INDEX, Index
from sparkfleet_runtime.artifact.integrity import (
    check_claims,
    check_downloads,
    check_index_encoding,
    check_serving_files,
    check_unfinished,
    coverage_warnings,
    weight_claims,
)
from sparkfleet_runtime.artifact.layer import LayerReader
from sparkfleet_runtime.artifact.listings import state_problem
from sparkfleet_runtime.artifact.manifest import size_on_disk
from sparkfleet_runtime.artifact.mtp import MtpExperts, read_mtp
from sparkfleet_runtime.artifact.packed import RankExperts
from sparkfleet_runtime.artifact.plain import check_weights
from sparkfleet_runtime.artifact.ranks import DEFAULT_TENSOR_SIZE, TENSOR_SIZES, tensor_sizes
from sparkfleet_runtime.artifact.records import CrossCheck, bitmap_failure
from sparkfleet_runtime.artifact.retained import read_retained
from sparkfleet_runtime.artifact.walk import walk

_PROBLEMS_PER_LAYER = 100  # one wrong size in the config faults every expert on every rank
_LAYER = re.compile(rf"{re.escape(glm.LAYERS)}([0-9]{{1,6}})\.")


@dataclass
class Report:
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # of what is amiss though the weights are sound
    edited: list[str] = field(default_factory=list)  # files that are not as they were published
    layers: dict[str, dict[str, int]] = field(default_factory=dict)  # layer -> K, or "2/2/3" -> experts
    size: int = 0  # bytes on disk
    rank_bytes: int = 0  # weights in the memory of one of four ranks, at least
    exl3: bool = False
    mtp_experts: MtpExperts | None = None  # None if there is no MTP layer to draft with
    mtp_rank_bytes: int = 0  # what drafting adds to `rank_bytes`
    mtp_absence: str = "the model has no EXL3 experts"
    tensor_sizes: list[int] | None = None  # that the EXL3 experts allow
    # The two figures for each of those sizes, or for every size if the model is plain.
    rank_bytes_by_size: dict[int, int] = field(default_factory=dict)
    mtp_rank_bytes_by_size: dict[int, int] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.problems

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def set_weights(self, footprint: Footprint) -> None:
        self.rank_bytes = footprint.rank_bytes(DEFAULT_TENSOR_SIZE)
        self.rank_bytes_by_size = self._by_size(footprint)

    def set_mtp_weights(self, footprint: Footprint) -> None:
        self.mtp_rank_bytes = footprint.rank_bytes(DEFAULT_TENSOR_SIZE)
        self.mtp_rank_bytes_by_size = self._by_size(footprint)

    def _by_size(self, footprint: Footprint) -> dict[int, int]:
        return {size: footprint.rank_bytes(size) for size in self.tensor_sizes or TENSOR_SIZES}


def check(root: str | os.PathLike[str], deep: bool = False) -> Report:
    """Reads metadata and headers; `deep` also hashes the weights. Raises only if `root` is no folder."""
    folder = require_folder(root)
    report, index, downloaded = Report(), None, 0
    contents = FolderContents(folder)
    try:
        paths = walk(folder, lambda: contents.shards).files
        report.size = sum(size_on_disk(folder / path) for path in paths)
        with collecting(report.problems):
            check_unfinished(contents, paths, report.problems, report.warnings)
            report.edited = find_edits(contents, paths, deep, report.problems, report.warnings)
            if deep:
                downloaded = check_downloads(contents, paths, report.problems)
        # Without a config it can only be a folder of EXL3 experts.
        report.exl3 = CONFIG not in contents.files or contents.is_exl3
        if report.exl3:
            with _without_cycle_collection():
                index = _check_model(Artifact(folder), contents, report)
        else:
            report.set_weights(Footprint(check_weights(contents, report.problems)))
            check_serving_files(contents, report.problems, report.warnings)
            check_index_encoding(contents, report.warnings)
    except ArtifactError as error:
        report.problems.append(str(error))
    published = contents.published
    if published.failure:
        report.problems.append(published.failure)
    report.warnings += published.warnings()
    check_claims(folder, weight_claims(contents), deep, report.problems)
    if index:
        report.warnings += coverage_warnings(published, index)
    if deep and not published.claims and not downloaded:
        report.warnings.append(
            "Nothing was hashed: no manifest, sidecar or download gives hashes to compare with."
        )
    report.problems = list(dict.fromkeys(report.problems))
    return report


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Parsing makes millions of objects and no cycles. Looking for some would take a sixth of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _check_model(artifact: Artifact, contents: FolderContents, report: Report) -> Index | None:
    if exists(artifact.root, INDEX) and not exists(artifact.root, CONFIG):
        # A whole model may be a pruned one, so the default sizes would fault sound tensors.
        raise ArtifactError(f"{CONFIG}: the file is missing. {AGAIN}")
    # An index or bitmap that cannot be read is one problem; the other accounts can still be checked.
    index, bitmap = None, None
    with collecting(report.problems):
        bitmap = artifact.bitmap
    if bitmap is not None and (problem := state_problem(bitmap, "its tiers")):
        report.problems.append(problem)
    with collecting(report.problems):
        index = artifact.index
    if bitmap is None and (problem := bitmap_failure(contents)):
        report.problems.append(problem)
    cross_check = CrossCheck(contents, artifact.config, index) if index else None

    footprint = Footprint()
    widths = []
    for layer in artifact.moe_layers:
        reader = LayerReader(artifact.root, artifact.config, index, bitmap, layer)
        if slices := reader.read():
            footprint.add_layer(slices)
            widths.append(slices[0].width * len(slices))
            report.layers[str(layer)] = _tiers(slices[0])
            if cross_check:
                cross_check.add_layer(slices[0])
        report.problems += reader.problems[:_PROBLEMS_PER_LAYER]
        if more := reader.problems[_PROBLEMS_PER_LAYER:]:
            report.problems.append(f"layer {layer}: {len(more):,} more problems are not listed.")
    if cross_check:
        report.warnings += cross_check.warnings()
    footprint.dense_bytes = _check_retained(artifact, contents, index, report)
    if widths:
        report.tensor_sizes = tensor_sizes(math.gcd(*widths))
    report.set_weights(footprint)
    if report.ok:
        mtp = read_mtp(artifact.root, artifact.config, index, bitmap)
        report.mtp_experts, report.mtp_absence = mtp.experts, mtp.absence
        if mtp.footprint:
            report.set_mtp_weights(mtp.footprint)
        if mtp.faulty:
            report.warnings.append(f"It is served without drafting, since {mtp.absence}.")
    return index


def _check_retained(artifact: Artifact, contents: FolderContents, index: Index | None, report: Report) -> int:
    """The bytes of the text model besides its experts: without vision and the MTP layer."""
    problems: list[str] = []
    shards = read_retained(artifact.root, artifact.config, index, problems)
    report.problems += problems
    if shards or problems:
        check_serving_files(contents, report.problems, report.warnings)
    else:
        report.warnings.append("The folder holds only routed experts. To serve, download the whole artifact.")
    return sum(
        stored.length
        for tensors in shards.values()
        for name, stored in tensors.items()
        if not name.startswith(glm.VISION)
        and not ((match := _LAYER.match(name)) and int(match[1]) >= artifact.config.num_layers)
    )


def _tiers(experts: RankExperts) -> dict[str, int]:
    counts = Counter((gate.k, up.k, down.k) for gate, up, down in experts)
    return {
        str(ks[0]) if len(set(ks)) == 1 else "/".join(map(str, ks)): count
        for ks, count in sorted(counts.items())
    }
