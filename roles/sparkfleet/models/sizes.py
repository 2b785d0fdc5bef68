"""Sizes in any config.json, under the names that architectures give them."""

from typing import Any

from sparkfleet_runtime.artifact.config import text_section
from sparkfleet_runtime.artifact.files import is_count

LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
HIDDEN = ("hidden_size", "n_embd", "d_model")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
LINEAR_HEADS = (
    "linear_num_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "mamba_num_heads",
    "mamba_n_heads",
)
DENSE_LAYERS = ("first_k_dense_replace",)
EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def size(config: dict[str, Any], names: tuple[str, ...]) -> int | None:
    """The first that the language model's config gives as a positive integer."""
    text = text_section(config)
    for name in names:
        value = text.get(name)
        if is_count(value) and value > 0:
            return value
    return None


def linear_heads(config: dict[str, Any]) -> list[int]:
    counts = [size(config, (name,)) for name in LINEAR_HEADS]
    if isinstance(section := text_section(config).get("linear_attn_config"), dict):
        counts.append(size(section, HEADS))
    return [count for count in counts if count]


def expert_width(config: dict[str, Any]) -> int | None:
    if not size(config, EXPERTS):
        return None
    return size(config, ("moe_intermediate_size", "intermediate_size"))


def dense_width(config: dict[str, Any]) -> int | None:
    """A model whose layers all have experts may still name a width, which nothing then uses."""
    if size(config, EXPERTS) and not size(config, DENSE_LAYERS):
        return None
    return size(config, ("intermediate_size", "n_inner", "ffn_hidden_size", "ffn_dim"))


def embedding_bytes(config: dict[str, Any]) -> int:
    """Quantised models keep it in 16 bits too."""
    return 2 * (size(config, ("vocab_size",)) or 0) * (size(config, HIDDEN) or 0)


def misspelt(config: dict[str, Any]) -> dict[str, str | float]:
    """Counts that are written as text or with a point, which vLLM would fail on."""
    text = text_section(config)
    names = (*LAYERS, *HEADS, *KEY_VALUE_HEADS, *LINEAR_HEADS)
    return {name: text[name] for name in names if isinstance(text.get(name), str | float)}
