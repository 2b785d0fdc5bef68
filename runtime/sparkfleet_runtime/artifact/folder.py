"""An artifact: a model folder, in any of the layouts that we read."""

import operator
import os
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from sparkfleet_runtime.artifact.config import CONFIG, QUANTIZATION_CONFIG, read_config
from sparkfleet_runtime.artifact.contents import FolderContents
from sparkfleet_runtime.artifact.files import ArtifactError, exists, show
from sparkfleet_runtime.artifact.index import INDEX, Index, read_index
from sparkfleet_runtime.artifact.layer import LayerReader
from sparkfleet_runtime.artifact.listings import BITMAP, read_bitmap, state_problem
from sparkfleet_runtime.artifact.mtp import Mtp, MtpExperts, mtp_reader, read_mtp
from sparkfleet_runtime.artifact.packed import RankExperts
from sparkfleet_runtime.artifact.ranks import DEFAULT_TENSOR_SIZE, TENSOR_SIZES
from sparkfleet_runtime.artifact.records import bitmap_failure
from sparkfleet_runtime.artifact.retained import read_retained
from sparkfleet_runtime.wording import either


class Artifact:
    """Opening reads only the config. The index and the bitmap are read once, on first use."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = require_folder(root)
        if not exists(self.root, CONFIG) and not exists(self.root, BITMAP):
            snapshots = (self.root / "snapshots").is_dir()
            raise ArtifactError(
                f"{self.root}: has neither {CONFIG} nor {BITMAP}. "
                + ("Name one of the folders in snapshots/." if snapshots else "Name the model's own folder.")
            )
        self.config = read_config(self.root)
        self.hidden_size = self.config.hidden_size
        self.num_experts = self.config.num_experts
        self.moe_layers = self.config.moe_layers

    @cached_property
    def index(self) -> Index | None:
        return read_index(self.root, self.config) if exists(self.root, INDEX) else None

    @cached_property
    def bitmap(self) -> dict[str, Any] | None:
        """None beside an index. Without one, only the bitmap can tell an expert from its shadow copy."""
        if exists(self.root, INDEX) or not exists(self.root, BITMAP):
            return None
        return read_bitmap(self.root)

    @cached_property
    def _failure(self) -> str | None:
        return bitmap_failure(FolderContents(self.root))

    @cached_property
    def mtp(self) -> Mtp:
        return read_mtp(self.root, self.config, self.index, self.bitmap)

    @property
    def mtp_layer(self) -> int | None:
        """The MTP layer's number, if the config declares it and all of it can be loaded."""
        return self.config.mtp_layer if self.mtp.experts else None

    @property
    def mtp_experts(self) -> MtpExperts | None:
        """With "exl3", `experts` finds them. With "bf16" they are among `retained_tensors`."""
        return self.mtp.experts

    def experts(self, layer: int, rank: int, size: int = DEFAULT_TENSOR_SIZE) -> list[RankExperts]:
        """Where one of `size` ranks finds its slices of a layer's experts. Opens no other layer's files.

        Stored slices have rotations of their own, so those that one rank holds cannot be joined.
        """
        drafts = _whole(layer) == self.config.num_layers and self.mtp_experts == "exl3"
        if _whole(layer) not in self.moe_layers and not drafts:
            raise ArtifactError(
                f"layer {show(layer)} is out of range: the routed experts of {self.root} "
                f"are in layers {self.moe_layers[0]} to {self.moe_layers[-1]}."
            )
        if _whole(size) not in TENSOR_SIZES:
            raise ArtifactError(
                f"EXL3 experts cannot be cut evenly for {show(size)} ranks. "
                f"Use a tensor-parallel size of {either(TENSOR_SIZES)}."
            )
        if _whole(rank) not in range(size):
            raise ArtifactError(
                f"rank {show(rank)} is out of range: layer {layer} has ranks 0 to {size - 1}."
            )
        if self.bitmap is not None and (problem := state_problem(self.bitmap, f"layer {layer}")):
            raise ArtifactError(problem)
        if self._failure:
            raise ArtifactError(self._failure)
        make_reader = mtp_reader if drafts else LayerReader
        reader = make_reader(self.root, self.config, self.index, self.bitmap, int(layer))
        found = reader.read(int(rank), int(size))
        _raise_first(reader.problems)
        return found

    def retained_tensors(self) -> dict[Path, frozenset[str]]:
        """Shard -> the tensors to take from it. Anything else in it is an expert or a shadow copy."""
        problems: list[str] = []
        shards = read_retained(self.root, self.config, self.index, problems)
        _raise_first(problems)
        if not shards:
            raise ArtifactError(
                f"{self.root}: holds no weights besides the routed experts. Download the whole artifact."
            )
        return {self.root / file: frozenset(tensors) for file, tensors in shards.items()}

    def retained_shards(self) -> list[Path]:
        """The files that hold anything but routed experts, each checked."""
        return list(self.retained_tensors())


def require_folder(root: str | os.PathLike[str]) -> Path:
    if not os.path.isdir(root):
        raise ArtifactError(f"{root}: no such folder. Name the model's own folder.")
    return Path(root).absolute()


def open_artifact(root: str | os.PathLike[str]) -> Artifact:
    """The same `Artifact` while its files stand, so that a model's 42 layers parse the index once."""
    folder = require_folder(root)
    kept = (CONFIG, QUANTIZATION_CONFIG, INDEX, BITMAP)
    return _cached(folder, tuple(_version(folder / name) for name in kept))


@lru_cache(maxsize=2)
def _cached(root: Path, versions: object) -> Artifact:
    return Artifact(root)


def _version(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _whole(value: Any) -> int | None:
    try:
        return operator.index(value)
    except TypeError:
        return None


def _raise_first(problems: list[str]) -> None:
    if problems:
        raise ArtifactError(problems[0])
