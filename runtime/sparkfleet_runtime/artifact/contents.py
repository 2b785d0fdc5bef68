"""What kind of model a set of files is. They may still be on the Hub."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from sparkfleet_runtime.artifact import glm
from sparkfleet_runtime.artifact.config import CONFIG, QUANTIZATION_CONFIG, Config, text_section
from sparkfleet_runtime.artifact.files import (
    AGAIN,
    JSON_LIMIT,
    MIB,
    ArtifactError,
    inside,
    parse_object,
    read_bytes,
    show,
)
from sparkfleet_runtime.artifact.index import INDEX, INDEX_LIMIT, PACKED
from sparkfleet_runtime.artifact.listings import BITMAP
from sparkfleet_runtime.artifact.manifest import MANIFESTS, Published, listed_files, read_published
from sparkfleet_runtime.artifact.shard import read_header

_SINGLE = "model.safetensors"
_CONFIG_LIMIT = 16 * MIB
_CONFIG_DEPTH = 32
_EXL3_FILES = (BITMAP, *MANIFESTS, "layers/layer-*-part-*", "layer-*-part-*", "retained/retained-*")
_EXPERT_LAYER = re.compile(r"\.layers\.([0-9]{1,6})\.mlp\.experts\.")


class Contents(ABC):
    files: Collection[str]  # relative paths

    @abstractmethod
    def read_bytes(self, name: str, limit: int = JSON_LIMIT) -> bytes:
        """Refuses a file of more than `limit` bytes."""

    def read(self, name: str, limit: int = JSON_LIMIT) -> dict[str, Any]:
        """A JSON file."""
        return parse_object(self.read_bytes(name, limit), name)

    def stored_names(self) -> Iterable[str]:
        """The tensors in the shards' own headers, where those can be read."""
        return ()

    def optional(self, name: str) -> dict[str, Any]:
        return self.read(name) if name in self.files else {}

    @cached_property
    def config(self) -> dict[str, Any]:
        config = self.read(CONFIG, _CONFIG_LIMIT)
        _refuse_deep_nesting(config)
        return config

    @cached_property
    def weight_map(self) -> dict[str, str] | None:
        """Tensor -> file, if there is an index."""
        return self._read_weight_map() if INDEX in self.files else None

    def _read_weight_map(self) -> dict[str, str]:
        found = self.read(INDEX, INDEX_LIMIT).get("weight_map")
        if not isinstance(found, dict) or not all(isinstance(file, str) for file in found.values()):
            raise ArtifactError(f"{INDEX}: weight_map is {show(found)}, expected tensors' files. {AGAIN}")
        paths = {file: inside(file, INDEX) for file in set(found.values())}
        return {name: paths[file] for name, file in found.items()}

    @cached_property
    def shards(self) -> list[str]:
        """The files that a plain model is loaded from."""
        if self.weight_map is not None:
            return sorted(set(self.weight_map.values()))
        if _SINGLE in self.files:
            return [_SINGLE]
        return sorted(path for path in self.files if path.endswith(".safetensors") and "/" not in path)

    @cached_property
    def is_exl3(self) -> bool:
        """Any one sign decides, so that an artifact that has lost the others is still refused as damaged."""
        if any(fnmatchcase(path, pattern) for pattern in _EXL3_FILES for path in self.files):
            return True
        if self._declares_exl3():
            return True
        names = {*(self.weight_map or ()), *self.stored_names()}
        if any(name.endswith(PACKED) for name in names):
            return True
        return bool(names) and glm.is_glm(self.config) and not self._has_routed_experts(names)

    @cached_property
    def listed(self) -> set[str]:
        """The files that the publisher's manifest vouches for."""
        manifests = [name for name in MANIFESTS if name in self.files]
        try:
            return listed_files(self.read(manifests[0])) if manifests else set()
        except ArtifactError:  # The check warns of it.
            return set()

    @cached_property
    def published(self) -> Published:
        return read_published(self.files, self.read)

    def is_weights(self, path: str) -> bool:
        """Whether tensors are loaded from the file. Only such a file has to be as its publisher made it."""
        if self._indexed_files is None:
            return path.endswith(".safetensors")
        return path in self._indexed_files

    @cached_property
    def _indexed_files(self) -> set[str] | None:
        if INDEX not in self.files:
            return None
        try:
            # The check of an EXL3 artifact would else hold half a million names twice.
            return set(self._read_weight_map().values())
        except ArtifactError:  # The check reports it.
            return None

    def _declares_exl3(self) -> bool:
        sections = [
            self.config.get("quantization_config"),
            text_section(self.config).get("quantization_config"),
        ]
        return any(map(_names_exl3, sections)) or _names_exl3(self.optional(QUANTIZATION_CONFIG))

    def _has_routed_experts(self, names: Iterable[str]) -> bool:
        """Those of the MTP layer do not count: an EXL3 artifact may keep them as BF16."""
        layers = text_section(self.config).get("num_hidden_layers")
        if not isinstance(layers, int):
            layers = Config.num_layers
        return any(int(found[1]) < layers for found in map(_EXPERT_LAYER.search, names) if found)


class FolderContents(Contents):
    """`files` lists only the places that tell a model's kind."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = set()
        for folder in ("", "layers/", "retained/"):
            with suppress(OSError):
                self.files.update(folder + name for name in os.listdir(root / folder) if name[0] != ".")

    def read_bytes(self, name: str, limit: int = JSON_LIMIT) -> bytes:
        return read_bytes(self.root, name, limit)

    def stored_names(self) -> Iterable[str]:
        for shard in self.shards:
            with suppress(ArtifactError):  # The check reports it.
                yield from read_header(self.root, shard)


def _names_exl3(quantization: object) -> bool:
    if not isinstance(quantization, dict):
        return False
    return any("exl3" in str(quantization.get(key)).lower() for key in ("quant_method", "format"))


def _refuse_deep_nesting(config: dict[str, Any]) -> None:
    level: list[Any] = [config]
    for _ in range(_CONFIG_DEPTH):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                inner.extend(value.values())
            elif isinstance(value, list):
                inner.extend(value)
        level = inner
    if level:
        raise ArtifactError(f"{CONFIG}: nested too deeply, over the limit of {_CONFIG_DEPTH} levels. {AGAIN}")
