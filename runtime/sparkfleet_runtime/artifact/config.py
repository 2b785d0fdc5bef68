"""The sizes in an EXL3 artifact's config.json. Whatever it leaves out is as in GLM-5.3-Flash."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkfleet_runtime.artifact import glm
from sparkfleet_runtime.artifact.files import (
    CORRECT,
    ArtifactError,
    UnsupportedArtifact,
    exists,
    is_count,
    read_object,
    show,
)
from sparkfleet_runtime.artifact.ranks import HADAMARD

CONFIG = "config.json"
QUANTIZATION_CONFIG = "quantization_config.json"
USE_SUPPORTED = "Use a GLM-5.3-Flash artifact with only its routed experts in EXL3, in the mcg codebook."
PUBLISHED_WIDTH = 2048  # of GLM-5.3-Flash's experts


@dataclass(frozen=True)
class Config:
    hidden_size: int = 4096
    expert_width: int | None = PUBLISHED_WIDTH  # over all ranks; None leaves it to the tensors
    num_experts: int = 288
    num_layers: int = 45
    moe_layers: tuple[int, ...] = tuple(range(3, 45))
    k4_count: int | None = 64
    k4_source: str = "a folder without config.json must have"
    mtp_layer: int | None = None  # as declared: the artifact may still leave it out


def read_config(root: Path) -> Config:
    if not exists(root, CONFIG):
        return Config()

    def separate() -> dict[str, Any]:
        return read_object(root, QUANTIZATION_CONFIG) if exists(root, QUANTIZATION_CONFIG) else {}

    return parse_config(read_object(root, CONFIG), separate)


def text_section(top: dict[str, Any]) -> dict[str, Any]:
    """The language model's part of any config.json. A model that also sees or hears nests it."""
    for key in ("text_config", "llm_config", "language_config"):
        if isinstance(section := top.get(key), dict):
            return section
    return top


def parse_config(top: dict[str, Any], separate: Callable[[], dict[str, Any]]) -> Config:
    """`separate` reads quantization_config.json, which is large and seldom needed."""
    text = _section(top, "text_config") or top
    _refuse_other_models(top, text)
    source, quantization = CONFIG, _section(top, "quantization_config")
    if not quantization:
        source, quantization = QUANTIZATION_CONFIG, separate()
    _refuse_other_codebooks(quantization, source)

    num_layers = _number(text, "num_hidden_layers", 1, 1024) or Config.num_layers
    # vLLM finds the MTP layer only under the type of the whole model.
    drafts = text.get("num_nextn_predict_layers") == 1 and top.get("model_type") == glm.MODEL_TYPES[0]
    return Config(
        hidden_size=_side(text, "hidden_size") or Config.hidden_size,
        expert_width=_side(text, "moe_intermediate_size"),
        num_experts=_number(text, "n_routed_experts", 1, 4096) or Config.num_experts,
        num_layers=num_layers,
        moe_layers=_moe_layers(text, num_layers),
        # The other declared counts are wrong in a published release, so they are not read.
        k4_count=_number(quantization, "k4_retained_experts_per_layer", 0, 4096, source),
        k4_source=f"{source} declares",
        mtp_layer=num_layers if drafts else None,
    )


def _section(top: dict[str, Any], key: str) -> dict[str, Any]:
    section = top.get(key)
    if section is not None and not isinstance(section, dict):
        raise ArtifactError(f"{CONFIG}: {key} is {show(section)}, expected an object. {CORRECT}")
    return section or {}


def _number(section: dict[str, Any], key: str, low: int, high: int, source: str = CONFIG) -> int | None:
    value = section.get(key)
    if value is None:
        return None
    if not is_count(value) or not low <= value <= high:
        raise ArtifactError(
            f"{source}: {key} is {show(value)}, expected an integer from {low} to {high:,}. {CORRECT}"
        )
    return value


def _side(text: dict[str, Any], key: str) -> int | None:
    value = _number(text, key, 1, 1 << 20)
    if value and value % HADAMARD:
        raise UnsupportedArtifact(
            f"{CONFIG}: {key} is {value}, but EXL3 needs a multiple of {HADAMARD}. {USE_SUPPORTED}"
        )
    return value


def _moe_layers(text: dict[str, Any], num_layers: int) -> tuple[int, ...]:
    kinds = text.get("mlp_layer_types")
    if kinds is None:
        first = _number(text, "first_k_dense_replace", 0, 1024)
        layers = tuple(range(Config.moe_layers[0] if first is None else first, num_layers))
    elif isinstance(kinds, list) and all(kind in ("dense", "sparse") for kind in kinds):
        layers = tuple(layer for layer, kind in enumerate(kinds[:num_layers]) if kind == "sparse")
    else:
        raise ArtifactError(
            f"{CONFIG}: mlp_layer_types is {show(kinds)}, expected a list of 'dense' and 'sparse'. {CORRECT}"
        )
    if not layers:
        raise UnsupportedArtifact(f"{CONFIG}: no layer has routed experts. {USE_SUPPORTED}")
    return layers


def _refuse_other_models(top: dict[str, Any], text: dict[str, Any]) -> None:
    listed = top.get("architectures") or []
    names = listed if isinstance(listed, list) else [listed]
    types = [section["model_type"] for section in (top, text) if "model_type" in section]
    others = [f"architecture {show(name)}" for name in names if name not in glm.ARCHITECTURES][:1]
    others += [f"model type {show(name)}" for name in types if name not in glm.MODEL_TYPES][:1]
    if others:
        raise UnsupportedArtifact(
            f"{CONFIG}: cannot run {', '.join(others)} in EXL3. "
            f"{USE_SUPPORTED} Other models are served in the formats that vLLM loads itself."
        )


def _refuse_other_codebooks(quantization: dict[str, Any], source: str) -> None:
    codebook = quantization.get("codebook")
    if codebook is None and quantization.get("mul1") is True:
        codebook = "mul1"
    if codebook is None and quantization.get("mcg") is False:
        codebook = "3inst"
    if codebook is not None and not (isinstance(codebook, str) and codebook.lower() == "mcg"):
        raise UnsupportedArtifact(f"{source}: cannot run the codebook {show(codebook)}. {USE_SUPPORTED}")
