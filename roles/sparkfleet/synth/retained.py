"""Random weights for all but the routed experts, under the names and dtypes of the real checkpoint."""

from collections.abc import Iterator
from functools import partial
from math import prod, sqrt

import numpy as np

from sparkfleet.synth.model import (
    CONV_KERNEL,
    DENSE_LAYERS,
    INDEX_DIM,
    PATCH,
    STREAMS,
    VISION,
    VOCABULARY,
    Model,
    Widths,
)
from sparkfleet.synth.shards import Tensor
from sparkfleet.synth.tokenizer import READABLE_IDS

Shapes = dict[str, tuple[int, ...]]

_FLOAT32 = ("A_log", "dt_bias", "e_score_correction_bias")


def retained_tensors(model: Model) -> Iterator[Tensor]:
    text: Shapes = {"embed_tokens.weight": (VOCABULARY, model.hidden), "norm.weight": (model.hidden,)}
    for layer in range(model.layers):
        text |= _under(f"layers.{layer}", _layer(model, layer))
    if model.mtp:
        text |= _under(f"layers.{model.layers}", _mtp_layer(model))
    shapes = _under("model.language_model", text) | _under(
        "model.visual", _vision(model.hidden, model.widths.vision_heads)
    )
    shapes["lm_head.weight"] = (VOCABULARY, model.hidden)
    for name, shape in shapes.items():
        dtype = "F32" if name.endswith(_FLOAT32) else "BF16"
        yield Tensor(name, dtype, shape, partial(_data, model, name, dtype, shape))


def _data(model: Model, name: str, dtype: str, shape: tuple[int, ...]) -> bytes:
    mean, deviation = _distribution(name, shape)
    values = mean + deviation * model.random(name).standard_normal(shape, np.float32)
    if name == "lm_head.weight":
        # Greedy answers are then printable, and never empty.
        values[READABLE_IDS] *= 4
    bits = values.astype("<f4").view("<u4")
    return bits.tobytes() if dtype == "F32" else (bits >> 16).astype("<u2").tobytes()


def _distribution(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """Activations stay near deviation 1, and no tensor is so plain that leaving it out would go unseen."""
    if name.endswith("embed_tokens.weight"):
        return 0.0, 1.0
    if name.endswith("dt_bias"):
        return -4.0, 1.0
    if len(shape) > 1:
        return 0.0, (0.5 if name == "lm_head.weight" else 1.0) / sqrt(prod(shape[1:]))
    if name.endswith((".weight", "_scale")):
        return 1.0, 0.1
    return 0.0, 0.02


def _layer(model: Model, layer: int) -> Shapes:
    hidden, mixes = model.hidden, STREAMS * (STREAMS + 2)
    shapes: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for site in ("hc_attn", "hc_ffn"):
        shapes |= {f"{site}_base": (mixes,), f"{site}_fn": (mixes, STREAMS * hidden), f"{site}_scale": (3,)}
    attention = _mla if layer % 4 == 3 else _kda
    shapes |= _under("self_attn", attention(hidden, model.widths))
    if layer not in model.moe_layers:
        return shapes | _under("mlp", _mlp(hidden, model.widths.dense))
    shapes["mlp.gate.weight"] = (model.experts, hidden)
    shapes["mlp.gate.e_score_correction_bias"] = (model.experts,)
    return shapes | _under("mlp.shared_experts", _mlp(hidden, model.width))


def _mtp_layer(model: Model) -> Shapes:
    """A layer with sparse attention and routed experts, like the first such one, but without mHC."""
    like = _layer(model, DENSE_LAYERS)
    shapes = {name: shape for name, shape in like.items() if not name.startswith("hc_")}
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        shapes[f"{norm}.weight"] = (model.hidden,)
    shapes["eh_proj.weight"] = (model.hidden, 2 * model.hidden)
    if model.mtp == "bf16":
        for expert in range(model.experts):
            shapes |= _under(f"mlp.experts.{expert}", _mlp(model.hidden, model.width))
    return shapes


def _mlp(hidden: int, width: int) -> Shapes:
    return {
        "gate_proj.weight": (width, hidden),
        "up_proj.weight": (width, hidden),
        "down_proj.weight": (hidden, width),
    }


def _kda(hidden: int, widths: Widths) -> Shapes:
    width = widths.heads * widths.kda_dim
    return {
        **{f"{name}_proj.weight": (width, hidden) for name in "qkv"},
        **{f"{name}_conv1d.weight": (width, 1, CONV_KERNEL) for name in "qkv"},
        **{f"{name}_a_proj.weight": (widths.kda_dim, hidden) for name in "fg"},
        **{f"{name}_b_proj.weight": (width, widths.kda_dim) for name in "fg"},
        "A_log": (widths.heads,),
        "dt_bias": (width,),
        "b_proj.weight": (widths.heads, hidden),
        "o_norm.weight": (widths.kda_dim,),
        "o_proj.weight": (hidden, width),
    }


def _mla(hidden: int, widths: Widths) -> Shapes:
    width = widths.heads * widths.mla_dim
    return {
        "q_a_proj.weight": (widths.query_rank, hidden),
        "q_a_layernorm.weight": (widths.query_rank,),
        "q_b_proj.weight": (width, widths.query_rank),
        "kv_a_proj_with_mqa.weight": (widths.latent_rank, hidden),
        "kv_a_layernorm.weight": (widths.latent_rank,),
        "kv_b_proj.weight": (2 * width, widths.latent_rank),
        "o_proj.weight": (hidden, width),
        "indexer.index_kpool_compress_ape": (widths.index_pool, INDEX_DIM),
        "indexer.index_kpool_compress_gate": (INDEX_DIM, hidden),
        "indexer.k_norm.weight": (INDEX_DIM,),
        "indexer.k_norm.bias": (INDEX_DIM,),
        "indexer.weights_proj.weight": (widths.index_heads, hidden),
        "indexer.wk.weight": (INDEX_DIM, hidden),
        "indexer.wq_b.weight": (widths.index_heads * INDEX_DIM, widths.query_rank),
    }


def _vision(hidden: int, heads: int) -> Shapes:
    biased: Shapes = {
        "patch_embed.proj.weight": (VISION, 3, 2, PATCH, PATCH),
        "blocks.0.attn.qkv.weight": (3 * VISION, VISION),
        "blocks.0.attn.proj.weight": (VISION, VISION),
        **_under("blocks.0.mlp", _mlp(VISION, VISION)),
        "downsample.weight": (hidden, VISION, 2, 2),
        "merger.post_projection_norm.weight": (hidden,),
    }
    return {
        **biased,
        **{name.removesuffix("weight") + "bias": shape[:1] for name, shape in biased.items()},
        **{f"blocks.0.attn.{name}_norm.weight": (VISION // heads,) for name in "qk"},
        **{f"{name}.weight": (VISION,) for name in ("blocks.0.norm1", "blocks.0.norm2", "post_layernorm")},
        **_under("merger", _mlp(hidden, VISION)),
        "merger.proj.weight": (hidden, hidden),
    }


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}
