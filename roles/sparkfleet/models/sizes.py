"""Sizes in any config.json, under the names that architectures give them."""

from typing import Any

from sparkfleet_runtime.artifact.config import text_section
from sparkfleet_runtime.artifact.files import is_count

LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
LINEAR_HEADS = ("linear_num_heads", "linear_num_key_heads", "linear_num_value_heads")
CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def size(config: dict[str, Any], names: tuple[str, ...]) -> int | None:
    """The first that the language model's config gives as a positive integer."""
    text = text_section(config)
    for name in names:
        value = text.get(name)
        if is_count(value) and value > 0:
            return value
    return None


def misspelt(config: dict[str, Any]) -> dict[str, str | float]:
    """Counts that are written as text or with a point, which vLLM would fail on."""
    text = text_section(config)
    names = (*LAYERS, *HEADS, *KEY_VALUE_HEADS, *LINEAR_HEADS)
    return {name: text[name] for name in names if isinstance(text.get(name), str | float)}
