"""What an artifact's headers say of its weights. The controller works out from it what a step reads."""

import re
from math import prod
from typing import Any, TypedDict

from sparkfleet_runtime.artifact import Artifact
from sparkfleet_runtime.artifact.contents import FolderContents
from sparkfleet_runtime.artifact.index import layer_prefix
from sparkfleet_runtime.artifact.integrity import has_chat_template
from sparkfleet_runtime.artifact.shard import Stored, read_header
from sparkfleet_runtime.node.layout import Layout

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+\.")


class Tensor(TypedDict):
    dtype: str
    values: int
    size: int  # in bytes


class Weights(TypedDict):
    config: dict[str, Any]
    chat_template: bool
    tensors: dict[str, Tensor]  # A layer's routed experts are added up, under a name without their numbers.


def survey(layout: Layout, id: str, ranks: int) -> Weights:
    """`ranks` is the tensor-parallel size, on which the bytes of EXL3 experts depend."""
    contents = FolderContents(layout.artifact(id))
    tensors: dict[str, Tensor] = {}
    if contents.is_exl3:
        _add_exl3(tensors, Artifact(contents.root), ranks)
    else:
        for shard in contents.shards:
            for name, stored in read_header(contents.root, shard).items():
                add(tensors, name, stored)
    return Weights(config=contents.config, chat_template=has_chat_template(contents), tensors=tensors)


def add(tensors: dict[str, Tensor], name: str, stored: Stored) -> None:
    tensor = tensors.setdefault(_EXPERT_NUMBER.sub("", name), Tensor(dtype=stored.dtype, values=0, size=0))
    tensor["values"] += prod(stored.shape)
    tensor["size"] += stored.length


def _add_exl3(tensors: dict[str, Tensor], artifact: Artifact, ranks: int) -> None:
    """The shards may hold other copies of an expert too, so only what a rank loads is counted."""
    for shard, names in artifact.retained_tensors().items():
        header = read_header(artifact.root, str(shard.relative_to(artifact.root)))
        for name in names:
            add(tensors, name, header[name])
    layers = list(artifact.moe_layers)
    if artifact.mtp_experts == "exl3":
        layers.append(artifact.config.num_layers)
    for layer in layers:
        size = ranks * sum(part.rank_bytes for part in artifact.experts(layer, 0, ranks))
        tensors[f"{layer_prefix(layer)}mlp.experts.packed"] = Tensor(dtype="U8", values=size, size=size)
