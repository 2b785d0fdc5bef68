"""What the controller must know of a model to plan its launch, as JSON that a node can send."""

from collections.abc import Mapping
from typing import Any, TypedDict, cast

from sparkfleet_runtime.artifact.config import (
    CONFIG,
    PUBLISHED_WIDTH,
    QUANTIZATION_CONFIG,
    parse_config,
    text_section,
)
from sparkfleet_runtime.artifact.contents import Contents
from sparkfleet_runtime.artifact.files import AGAIN, ArtifactError
from sparkfleet_runtime.artifact.footprint import Footprint
from sparkfleet_runtime.artifact.index import INDEX, is_retained
from sparkfleet_runtime.artifact.integrity import TOKENIZER_CONFIG, has_chat_template, has_tokenizer
from sparkfleet_runtime.artifact.mtp import MtpExperts, mtp_by_names
from sparkfleet_runtime.artifact.plain import require_shards
from sparkfleet_runtime.artifact.ranks import DEFAULT_TENSOR_SIZE, tensor_sizes
from sparkfleet_runtime.artifact.report import Report


class Summary(TypedDict):
    config: dict[str, Any]
    exl3: bool
    weight_bytes: int  # that all ranks together load, at least
    tensor_sizes: list[int] | None  # that its EXL3 experts allow; None for a plain model
    mtp_experts: MtpExperts | None
    mtp_bytes: int  # what drafting adds to `weight_bytes`
    mtp_absence: str
    tokenizer: bool
    own_tokenizer_class: str | None  # if the model brings code for it
    chat_template: bool


def summarize(contents: Contents, report: Report) -> Summary:
    tokenizer = contents.optional(TOKENIZER_CONFIG)
    code = tokenizer.get("auto_map")
    brings_code = isinstance(code, list) or (isinstance(code, dict) and "AutoTokenizer" in code)
    return Summary(
        config=contents.config if CONFIG in contents.files else {},
        exl3=report.exl3,
        weight_bytes=report.rank_bytes_by_size.get(1, 0),
        tensor_sizes=report.tensor_sizes,
        mtp_experts=report.mtp_experts,
        mtp_bytes=report.mtp_rank_bytes_by_size.get(1, 0),
        mtp_absence=report.mtp_absence,
        tokenizer=has_tokenizer(contents.files),
        own_tokenizer_class=str(tokenizer.get("tokenizer_class")) if brings_code else None,
        chat_template=has_chat_template(contents),
    )


def from_stored(stored: Mapping[str, Any]) -> Summary:
    """An older sparkfleet knew only clusters of four, and noted what one of their ranks holds."""
    fields = dict(stored)
    if "weight_bytes" not in fields:
        fields["weight_bytes"] = fields.pop("rank_bytes") * DEFAULT_TENSOR_SIZE
        fields["mtp_bytes"] = fields.pop("mtp_rank_bytes") * DEFAULT_TENSOR_SIZE
        width = text_section(fields["config"]).get("moe_intermediate_size") or PUBLISHED_WIDTH
        fields["tensor_sizes"] = tensor_sizes(width) if fields["exl3"] else None
    return cast(Summary, fields)


def foresee(contents: Contents, sizes: Mapping[str, int]) -> Summary:
    """Without the weights, whose own check has the last word. Raises for what can be refused already."""
    if CONFIG not in contents.files:
        raise ArtifactError(f"{CONFIG}: the file is missing. Name a model in the format of transformers.")
    for shard in contents.shards:
        if shard not in sizes:
            raise ArtifactError(f"{shard}: the file is missing, though {INDEX} uses it. {AGAIN}")
    report = _foresee_exl3(contents, sizes) if contents.is_exl3 else _foresee_plain(contents, sizes)
    return summarize(contents, report)


def _foresee_exl3(contents: Contents, sizes: Mapping[str, int]) -> Report:
    config = parse_config(contents.config, lambda: contents.optional(QUANTIZATION_CONFIG))
    retained = [name for name in contents.weight_map or () if is_retained(name, config, INDEX)]
    if contents.weight_map is not None and not retained:
        raise ArtifactError(f"{INDEX}: names no weights besides the routed experts. {AGAIN}")
    mtp = mtp_by_names(config, contents.weight_map)
    # Shards do not tell the MTP layer's bytes from the others.
    size = sum(sizes[shard] for shard in contents.shards)
    report = Report(exl3=True, mtp_experts=mtp.experts, mtp_absence=mtp.absence)
    # Sliced or not, the whole width decides.
    report.tensor_sizes = tensor_sizes(config.expert_width or PUBLISHED_WIDTH)
    report.set_weights(Footprint(size))
    return report


def _foresee_plain(contents: Contents, sizes: Mapping[str, int]) -> Report:
    require_shards(contents)
    size = sum(sizes[shard] for shard in contents.shards)
    sections = (contents.config, text_section(contents.config))
    if any(section.get(key) == "float32" for section in sections for key in ("dtype", "torch_dtype")):
        size //= 2
    report = Report()
    report.set_weights(Footprint(size))
    return report
