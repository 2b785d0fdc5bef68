"""Any model of no known family. vLLM's own defaults apply, and its small model is its first layers."""

import copy
import math
import re
from typing import Any

from sparkfleet.models import sizes
from sparkfleet.models.model import PLAIN_DUMMY_ARGUMENTS, SMALL_LIMITS, Family, LayerCache, Model, SmallModel
from sparkfleet.models.parallelism import attends_in_every_stage
from sparkfleet_runtime.artifact.config import text_section
from sparkfleet_runtime.node.state import Parallelism

# The model's own context, or as much of it as the cache holds. Without this vLLM would not start.
_DEFAULTS = ("--max-model-len", "auto")
# On a CPU, a long prompt in one step could pass for a hang.
_ON_A_CPU = (*_DEFAULTS, "--max-num-batched-tokens", "512")

_FEWEST_LAYERS = 2
_MOST_RANK_BYTES = 3 << 30  # It may have to run beside a model that is serving.
_PROMPT_TOKENS = 8
_CONTEXT = 64
_LEAST_VOCABULARY = 256  # for the token ids of the check's prompt
# Keys that speak of layers, and still hold when the last layers are dropped.
_UNAFFECTED = ("norm", "scale_attn", "layerdrop", "max_window_layers", "num_nextn_predict_layers")
_OTHER_ATTENTION = re.compile("window|chunk|compress|mamba|linear|multi_query|sparse_att|period")


def _small_model(model: Model, parallelism: Parallelism) -> SmallModel | None:
    """None where the cut might make a model that fails although the whole one would not."""
    config = copy.deepcopy(model.config)
    text = text_section(config)
    layers = sizes.size(config, sizes.LAYERS)
    vocabulary = sizes.size(config, ("vocab_size",)) or _LEAST_VOCABULARY
    context = sizes.size(config, sizes.CONTEXT) or _CONTEXT
    # The check's folder holds no code.
    if not layers or "auto_map" in config or vocabulary < _LEAST_VOCABULARY or context < _CONTEXT:
        return None
    by_layer = _lists_by_layer(text, layers)
    if by_layer is None:
        return None

    dense = sizes.size(config, sizes.DENSE_LAYERS) or 0
    kept = min(layers, max(_FEWEST_LAYERS, dense + 1, parallelism.pipeline))
    for key in by_layer:
        kept = max(kept, _length_with_every_kind(text[key]))
    while kept < layers and not attends_in_every_stage(model, kept, parallelism.pipeline):
        kept += 1
    fullest_stage = math.ceil(kept / parallelism.pipeline)
    if model.weight_bytes * fullest_stage // layers // parallelism.tensor > _MOST_RANK_BYTES:
        return None
    for key in by_layer:
        text[key] = text[key][:kept]
    for key in text.keys() & sizes.LAYERS:
        text[key] = kept
    limits = {**SMALL_LIMITS[model.device], "max-model-len": _CONTEXT}
    if model.device == "cpu":
        limits["kv-cache-memory-bytes"] = "64M"  # Its widths are real, and a CPU's blocks are long.
    return SmallModel(config, PLAIN_DUMMY_ARGUMENTS, _PROMPT_TOKENS, limits)


def _layer_caches(config: dict[str, Any], ranks: int, dtype: str) -> list[LayerCache] | None:
    """Counts layers of full attention. With any other kind it is left to vLLM what a context takes."""
    text = text_section(config)
    layers = sizes.size(config, sizes.LAYERS)
    by_layer = _lists_by_layer(text, layers) if layers else None
    if not layers or by_layer not in ([], ["layer_types"]):
        return None
    if by_layer and set(map(str, text["layer_types"])) != {"full_attention"}:
        return None
    other_kinds = [key for key, value in text.items() if value and _OTHER_ATTENTION.search(key)]
    if text.get("use_sliding_window") is False:
        other_kinds = [key for key in other_kinds if "window" not in key]
    values = _cached_values(config, ranks)
    if other_kinds or not values or not dtype.startswith(("auto", "bfloat16", "float16", "fp8")):
        return None
    in_8_bits = dtype.startswith("fp8") or "kv_cache" in str(config.get("quantization_config"))
    return [LayerCache(token_bytes=values if in_8_bits else 2 * values)] * layers


def _cached_values(config: dict[str, Any], ranks: int) -> int | None:
    """How many numbers a layer keeps of a token on one rank."""
    if latent := sizes.size(config, ("kv_lora_rank",)):
        return latent + (sizes.size(config, ("qk_rope_head_dim",)) or 0)
    heads, hidden = sizes.size(config, sizes.HEADS), sizes.size(config, sizes.HIDDEN)
    if not (heads and hidden):
        return None
    head_size = sizes.size(config, ("head_dim",)) or hidden // heads
    shared = sizes.size(config, sizes.KEY_VALUE_HEADS) or heads
    return 2 * max(1, shared // ranks) * head_size


def _lists_by_layer(text: dict[str, Any], layers: int) -> list[str] | None:
    """The keys that list something for each layer. None if another key may speak of single layers."""
    keys = [key for key, value in text.items() if isinstance(value, list) and _per_layer(key, value, layers)]
    if any(_places_layers(key, value) for key, value in text.items() if key not in keys):
        return None
    return keys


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


FAMILY = Family(lambda config: True, None, {"cuda": _DEFAULTS, "cpu": _ON_A_CPU}, _small_model, _layer_caches)
