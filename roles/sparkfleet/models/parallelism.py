"""The ways in which vLLM can share a model out: each layer among ranks, and the layers among stages."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from sparkfleet.models import sizes
from sparkfleet.models.model import Model
from sparkfleet_runtime.artifact.config import text_section
from sparkfleet_runtime.artifact.files import is_count
from sparkfleet_runtime.node.state import Parallelism
from sparkfleet_runtime.wording import either

NO_PIPELINE = Path(__file__).with_name("no_pipeline.txt")
_VOCABULARY_PADDING = 64
_WITHOUT_KEYS = ("linear_attention", "mamba", "conv")  # kinds of layer that keep only a state


def candidates(hosts: int) -> list[Parallelism]:
    """Lists the shortest pipeline first: stages take turns, so they make no single request faster."""
    return [Parallelism(hosts // stages, stages) for stages in range(1, hosts + 1) if hosts % stages == 0]


def stage_layers(layers: int, stages: int) -> list[range]:
    """As in vLLM, the layers that are left over go to the stages before the last."""
    counts = [layers // stages] * stages
    for extra in range(layers % stages):
        counts[-2 - extra] += 1
    ranges = []
    start = 0
    for count in counts:
        ranges.append(range(start, start + count))
        start += count
    return ranges


def tensor_obstacle(model: Model, ranks: int) -> str | None:
    """Says why the model's layers cannot be cut among that many ranks."""
    if reason := uneven_part(model.config, ranks):
        return reason
    if model.tensor_sizes is not None and ranks not in model.tensor_sizes:
        return f"its EXL3 experts can be cut only among {either(model.tensor_sizes)} ranks"
    return None


def pipeline_obstacle(model: Model, stages: int, stock: bool) -> str | None:
    """Says why the model cannot run in that many stages. Of a vLLM that is not `stock`, less is known."""
    if stages == 1:
        return None
    if stock and not model.exl3 and (name := _without_pipeline(model)):
        return f"vLLM has no pipeline for {name}"
    layers = sizes.size(model.config, sizes.LAYERS)
    if layers and layers < stages:
        return f"its {layers} layers are too few for {stages} stages"
    if layers and not attends_in_every_stage(model, layers, stages):
        return f"its {layers} layers are too few for {stages} stages with a layer of full attention in each"
    return None


def attends_in_every_stage(model: Model, layers: int, stages: int) -> bool:
    """Judges the model's first `layers`. Each rank lays its cache out by its own layers of full attention."""
    kinds = text_section(model.config).get("layer_types")
    if isinstance(kinds, list):
        attends = [kind not in _WITHOUT_KEYS for kind in kinds]
    else:
        attends = [
            cache.token_bytes > 0 for cache in model.family.layer_caches(model.config, 1, "auto") or ()
        ]
    if not any(attends):
        return True
    return all(any(attends[stage.start : stage.stop]) for stage in stage_layers(layers, stages))


def uneven_part(config: dict[str, Any], ranks: int) -> str | None:
    """Names the first part of any model, or of a drafter, that does not divide among the ranks."""
    return next(_uneven_parts(config, ranks), None)


def _uneven_parts(config: dict[str, Any], ranks: int) -> Iterator[str]:
    among = f"among {ranks} ranks"
    heads = sizes.size(config, sizes.HEADS)
    if heads and heads % ranks:
        yield f"its {heads} attention heads do not divide {among}"
    shared = sizes.size(config, sizes.KEY_VALUE_HEADS)
    # With fewer of these than ranks, several ranks hold the same one.
    if shared and shared % ranks and ranks % shared:
        yield f"its {shared} key-value heads do not divide {among}"
    for count in sizes.linear_heads(config):
        if count % ranks:
            yield f"its {count} linear attention heads do not divide {among}"
    width = sizes.expert_width(config)
    if width and width % ranks:
        yield f"its experts' width of {width:,} does not divide {among}"
    width = sizes.dense_width(config)
    if width and width % ranks:
        yield f"its MLP's width of {width:,} does not divide {among}"
    group = _quantisation_group(config)
    if width and group and width % group == 0 and width // group % ranks:
        yield f"its MLP's {width // group} quantisation groups do not divide {among}"
    if vocabulary := sizes.size(config, ("vocab_size",)):
        padded = vocabulary + -vocabulary % _VOCABULARY_PADDING
        if padded % ranks:
            yield f"its padded vocabulary of {padded:,} does not divide {among}"


def _quantisation_group(config: dict[str, Any]) -> int | None:
    """How many inputs share a scale, in the formats whose dense layers vLLM will not cut inside a group."""
    section = config.get("quantization_config") or text_section(config).get("quantization_config")
    # vLLM pads or refines the groups of experts, and the dense layers beside them are often left as they are.
    if not isinstance(section, dict) or sizes.size(config, sizes.EXPERTS):
        return None
    group = None
    if section.get("quant_method") in ("awq", "gptq"):
        group = section.get("group_size")
    block = section.get("weight_block_size")
    if section.get("quant_method") == "fp8" and isinstance(block, list) and block:
        group = block[-1]
    return group if is_count(group) and group > 0 else None


def _without_pipeline(model: Model) -> str | None:
    if model.family.pipeline_needs_plugin:
        return f"{model.family.served_name} without EXL3 experts"
    architectures = model.config.get("architectures")
    if isinstance(architectures, list) and architectures and str(architectures[0]) in _listed():
        return str(architectures[0])
    return None


@cache
def _listed() -> frozenset[str]:
    lines = NO_PIPELINE.read_text(encoding="utf-8").splitlines()
    return frozenset(line for line in lines if not line.startswith("#"))
