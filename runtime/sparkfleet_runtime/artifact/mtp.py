"""The MTP layer, which drafts tokens. Serving does not need it, so a fault in it only rules out drafting."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sparkfleet_runtime.artifact.config import CONFIG, Config
from sparkfleet_runtime.artifact.files import ArtifactError, show
from sparkfleet_runtime.artifact.footprint import Footprint
from sparkfleet_runtime.artifact.glm import MODEL_TYPES
from sparkfleet_runtime.artifact.index import INDEX, Index, layer_prefix
from sparkfleet_runtime.artifact.layer import LayerReader
from sparkfleet_runtime.artifact.retained import read_retained
from sparkfleet_runtime.artifact.shard import Stored
from sparkfleet_runtime.artifact.tensors import PROJECTIONS

MtpExperts = Literal["bf16", "exl3"]

_FLOATS = ("BF16", "F16", "F32")
_EXPERTS = "mlp.experts."
# The embedding and the head are the model's own.
_DENSE = (
    "eh_proj.weight",
    "enorm.weight",
    "hnorm.weight",
    "input_layernorm.weight",
    "post_attention_layernorm.weight",
    "shared_head.norm.weight",
    "mlp.gate.weight",
    "mlp.gate.e_score_correction_bias",
    "mlp.shared_experts.gate_proj.weight",
    "mlp.shared_experts.up_proj.weight",
    "mlp.shared_experts.down_proj.weight",
    "self_attn.q_a_proj.weight",
    "self_attn.q_a_layernorm.weight",
    "self_attn.q_b_proj.weight",
    "self_attn.kv_a_proj_with_mqa.weight",
    "self_attn.kv_a_layernorm.weight",
    "self_attn.kv_b_proj.weight",
    "self_attn.o_proj.weight",
    "self_attn.indexer.index_kpool_compress_ape",
    "self_attn.indexer.index_kpool_compress_gate",
    "self_attn.indexer.k_norm.weight",
    "self_attn.indexer.k_norm.bias",
    "self_attn.indexer.weights_proj.weight",
    "self_attn.indexer.wk.weight",
    "self_attn.indexer.wq_b.weight",
)


class Mtp(NamedTuple):
    """What an artifact has to draft with. Without `experts` it has nothing, and `absence` says why."""

    experts: MtpExperts | None
    footprint: Footprint | None = None
    absence: str = ""
    faulty: bool = False  # some of the layer is there


_DECLARATION = f"num_nextn_predict_layers of 1, and the model_type {MODEL_TYPES[0]}"
_UNDECLARED = Mtp(None, absence=f"{CONFIG} declares no MTP layer (vLLM needs {_DECLARATION})")
_LEFT_OUT = Mtp(None, absence="the artifact leaves out the MTP layer")


def mtp_by_names(config: Config, names: Iterable[str] | None) -> Mtp:
    """As far as the names in an index tell, before any weights are downloaded. The size stays unknown."""
    if config.mtp_layer is None:
        return _UNDECLARED
    if names is None:
        return Mtp(None, absence=f"there is no {INDEX} to find the MTP layer by before the download")
    prefix = layer_prefix(config.mtp_layer)
    tails = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    if not tails:
        return _LEFT_OUT
    packed = {tail.split(".")[2] for tail in tails if tail.startswith(_EXPERTS) and tail.endswith(".mcg")}
    try:
        _require(_DENSE, tails)
        if len(packed) == config.num_experts:
            return Mtp("exl3")
        _require(_unpacked_shapes(config), tails)
    except ArtifactError as error:
        return _fault(error)
    return Mtp("bf16")


def read_mtp(root: Path, config: Config, index: Index | None, bitmap: dict[str, Any] | None) -> Mtp:
    """Looks at all ranks' tensors, so that every rank comes to the same answer."""
    layer = config.mtp_layer
    if layer is None:
        return _UNDECLARED
    try:
        tensors = _retained(root, config, index, layer)
        if not tensors:
            return _LEFT_OUT
        _require(_DENSE, tensors)
        _require_floats(tensors)
        footprint = Footprint(sum(stored.length for stored in tensors.values()))
        if any(tail.startswith(_EXPERTS) for tail in tensors):
            _check_unpacked(config, tensors)
            return Mtp("bf16", footprint)
        reader = mtp_reader(root, config, index, bitmap, layer)
        slices = reader.read()
        if reader.problems:
            raise ArtifactError(reader.problems[0])
    except ArtifactError as error:
        return _fault(error)
    footprint.add_layer(slices)
    return Mtp("exl3", footprint)


def mtp_reader(
    root: Path, config: Config, index: Index | None, bitmap: dict[str, Any] | None, layer: int
) -> LayerReader:
    """Publishers pack this layer apart from the others, so their tiers and counts need not cover it."""
    listed = bitmap.get("layers") if bitmap else None
    if not (isinstance(listed, dict) and str(layer) in listed):
        bitmap = None
    return LayerReader(root, replace(config, k4_count=None), index, bitmap, layer)


def _retained(root: Path, config: Config, index: Index | None, layer: int) -> dict[str, Stored]:
    """The layer's tensors that are not packed, by the rest of their names."""
    prefix = layer_prefix(layer)
    if index:
        retained = {}
        for file, names in index.retained.items():
            if own := [name for name in names if name.startswith(prefix)]:
                retained[file] = own
        index = replace(index, retained=retained)
    problems: list[str] = []
    shards = read_retained(root, config, index, problems)
    if problems:
        raise ArtifactError(problems[0])
    tensors = {}
    for shard in shards.values():
        for name, stored in shard.items():
            if name.startswith(prefix):
                tensors[name.removeprefix(prefix)] = stored
    return tensors


def _unpacked_shapes(config: Config) -> dict[str, tuple[int | None, int | None]]:
    shapes: dict[str, tuple[int | None, int | None]] = {}
    for expert in range(config.num_experts):
        gate, up, down = (f"{_EXPERTS}{expert}.{projection}.weight" for projection in PROJECTIONS)
        shapes[gate] = shapes[up] = (config.expert_width, config.hidden_size)
        shapes[down] = (config.hidden_size, config.expert_width)
    return shapes


def _check_unpacked(config: Config, tensors: dict[str, Stored]) -> None:
    shapes = _unpacked_shapes(config)
    _require(shapes, tensors)
    for tail, stored in tensors.items():
        if not tail.startswith(_EXPERTS):
            continue
        if tail not in shapes:
            raise ArtifactError(f"{show(tail)} is no weight of experts 0 to {config.num_experts - 1}.")
        if config.expert_width and stored.shape != shapes[tail]:
            raise ArtifactError(f"{tail} has shape {list(stored.shape)}, expected {list(shapes[tail])}.")


def _require(wanted: Iterable[str], found: Collection[str]) -> None:
    for tail in wanted:
        if tail not in found:
            raise ArtifactError(f"{tail} is not in the files that {INDEX} names.")


def _require_floats(tensors: dict[str, Stored]) -> None:
    for tail, stored in tensors.items():
        if stored.dtype not in _FLOATS:
            raise ArtifactError(f"{show(tail)} is stored as {stored.dtype}.")


def _fault(error: ArtifactError) -> Mtp:
    return Mtp(None, absence=f"the MTP layer cannot be loaded: {str(error).rstrip('.')}", faulty=True)
