"""model.safetensors.index.json: which file holds each tensor."""

import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from sparkfleet_runtime.artifact.config import USE_SUPPORTED, Config
from sparkfleet_runtime.artifact.files import (
    AGAIN,
    MIB,
    ArtifactError,
    UnsupportedArtifact,
    read_object,
    show,
)
from sparkfleet_runtime.artifact.glm import LAYERS

INDEX = "model.safetensors.index.json"
INDEX_LIMIT = 128 * MIB  # twice the published ones
_EXPERT = re.compile(rf"{re.escape(LAYERS)}([0-9]{{1,6}})\.mlp\.experts\.([0-9]{{1,6}})\.(.+)")
PACKED = (".trellis", ".suh", ".svh", ".mcg", ".mul1")

# Of one layer: expert -> the rest of a tensor's name ("up_proj.rank2.suh") -> file.
Locations = dict[int, dict[str, str]]


@dataclass(frozen=True)
class Index:
    """File names are as the index spells them: pass them through `inside` before use."""

    experts: dict[int, Locations]  # by layer; of the MTP layer, only what is packed
    retained: dict[str, list[str]]  # file -> tensors
    files: frozenset[str]
    tensor_count: int


def layer_prefix(layer: int) -> str:
    return f"{LAYERS}{layer}."


def expert_prefix(layer: int, expert: int) -> str:
    return f"{layer_prefix(layer)}mlp.experts.{expert}."


def is_retained(name: str, config: Config, source: str) -> bool:
    """Whether a tensor is vLLM's to load. The MTP layer's own experts are, unless they are packed."""
    match = _EXPERT.fullmatch(name)
    if match and int(match[1]) in config.moe_layers:
        return False
    if not name.endswith(PACKED):
        return True
    if match and int(match[1]) >= config.num_layers:
        return False
    raise UnsupportedArtifact(
        f"{source}: {show(name)} is packed but is no routed expert of this model, "
        f"as in a stock ExLlamaV3 conversion. {USE_SUPPORTED}"
    )


def read_index(root: Path, config: Config) -> Index:
    weight_map = read_object(root, INDEX, limit=INDEX_LIMIT).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ArtifactError(f"{INDEX}: weight_map is {show(weight_map)}, expected an object. {AGAIN}")
    experts: dict[int, Locations] = {layer: defaultdict(dict) for layer in config.moe_layers}
    retained = defaultdict(list)
    packed_mtp: Locations = defaultdict(dict)
    for name, file in weight_map.items():
        if not isinstance(file, str):
            raise ArtifactError(f"{INDEX}: {show(name)} is in {show(file)}, expected a file name. {AGAIN}")
        match = _EXPERT.fullmatch(name)
        if match and (layer := experts.get(int(match[1]))) is not None:
            # Half a million entries stay in every rank's memory, but have few distinct strings.
            layer[int(match[2])][sys.intern(match[3])] = sys.intern(file)
        elif is_retained(name, config, INDEX):
            retained[file].append(name)
        elif match and int(match[1]) == config.mtp_layer:
            packed_mtp[int(match[2])][sys.intern(match[3])] = sys.intern(file)
    if config.mtp_layer is not None:
        experts[config.mtp_layer] = packed_mtp
    return Index(
        experts={layer: dict(locations) for layer, locations in experts.items()},
        retained=dict(retained),
        files=frozenset(weight_map.values()),
        tensor_count=len(weight_map),
    )
