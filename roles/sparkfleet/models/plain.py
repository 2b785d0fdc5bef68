"""Any model of no known family. vLLM's own defaults apply, and its small model is its first layers."""

import copy
from typing import Any

from sparkfleet.models import sizes
from sparkfleet.models.model import PLAIN_DUMMY_ARGUMENTS, SMALL_LIMITS, Family, SmallModel
from sparkfleet_runtime.artifact.config import text_section
from sparkfleet_runtime.artifact.summary import Summary

# The model's own context, or as much of it as the stack's cache holds. Without this vLLM would not start.
_DEFAULTS = ("--max-model-len", "auto")

_FEWEST_LAYERS = 2
_MOST_RANK_BYTES = 3 << 30  # It may have to run beside a model that is serving.
_PROMPT_TOKENS = 8
_CONTEXT = 64
_LEAST_VOCABULARY = 256  # for the token ids of the check's prompt
# Keys that speak of layers, and still hold when the last layers are dropped.
_UNAFFECTED = ("norm", "scale_attn", "layerdrop", "max_window_layers", "num_nextn_predict_layers")


def _small_model(summary: Summary, device: str) -> SmallModel | None:
    """None where the cut might make a model that fails although the whole one would not."""
    config = copy.deepcopy(summary["config"])
    text = text_section(config)
    layers = sizes.size(config, sizes.LAYERS)
    vocabulary = sizes.size(config, ("vocab_size",)) or _LEAST_VOCABULARY
    context = sizes.size(config, sizes.CONTEXT) or _CONTEXT
    # The check's folder holds no code.
    if not layers or "auto_map" in config or vocabulary < _LEAST_VOCABULARY or context < _CONTEXT:
        return None
    by_layer = [
        key for key, value in text.items() if isinstance(value, list) and _per_layer(key, value, layers)
    ]
    if any(_places_layers(key, value) for key, value in text.items() if key not in by_layer):
        return None

    kept = min(layers, max(_FEWEST_LAYERS, (sizes.size(config, ("first_k_dense_replace",)) or 0) + 1))
    for key in by_layer:
        kept = max(kept, _length_with_every_kind(text[key]))
    if summary["weight_bytes"] // 4 * kept // layers > _MOST_RANK_BYTES:
        return None
    for key in by_layer:
        text[key] = text[key][:kept]
    for key in text.keys() & sizes.LAYERS:
        text[key] = kept
    limits = {**SMALL_LIMITS[device], "max-model-len": _CONTEXT}
    if device == "cpu":
        limits["kv-cache-memory-bytes"] = "64M"  # Its widths are real, and a CPU's blocks are long.
    return SmallModel(config, PLAIN_DUMMY_ARGUMENTS, _PROMPT_TOKENS, limits)


def _per_layer(key: str, values: list[Any], layers: int) -> bool:
    return len(values) == layers and ("layer" in key or key.endswith("_types"))


def _places_layers(key: str, value: object) -> bool:
    """Whether a setting may tie something to a layer's number."""
    if not value or key in sizes.LAYERS or any(word in key for word in _UNAFFECTED):
        return False
    if isinstance(value, dict):
        return key != "quantization_config" and any(_places_layers(*item) for item in value.items())
    if key == "moe_layer_freq":
        return value != 1
    return any(word in key for word in ("layer", "pattern", "interval"))


def _length_with_every_kind(kinds: list[Any]) -> int:
    first: dict[str, int] = {}
    for place, kind in enumerate(kinds):
        first.setdefault(repr(kind), place)
    return max(first.values()) + 1


FAMILY = Family(lambda config: True, None, {"cuda": _DEFAULTS, "cpu": _DEFAULTS}, _small_model)
