"""A drafter of the DFlash2 architecture, for a model of any size."""

import json

import torch
from safetensors.torch import save_file

_LAYERS, _TAPS, _RANK = 2, [1, 2, 3], 64
_CONV_TAPS, _CONV_GROUP = 2, 16
_POSITIONS = 1 << 20


def dflash2_config(hidden, vocabulary, positions=_POSITIONS):
    return {
        "architectures": ["DFlash2DraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "vocab_size": vocabulary,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": positions,
        "layer_types": ["sliding_attention"] * _LAYERS,
        "use_sliding_window": True,
        "sliding_window": 2048,
        "is_causal": False,
        "dflash_config": {
            "block_size": 8,
            "mask_token_id": vocabulary - 1,
            "target_layer_ids": _TAPS,
            "conv_kernel_size": _CONV_TAPS,
            "conv_group_size": _CONV_GROUP,
            "selector_rank": _RANK,
            "selector_top_k": 16,
        },
    }


def write_dflash2(folder, hidden, vocabulary, without=None, positions=_POSITIONS):
    """Like the published ones, it has neither an embedding nor a head."""
    shapes = {
        "fc.weight": (hidden, len(_TAPS) * hidden),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
        "candidate_selector.hidden_projection.weight": (_RANK, hidden),
        "candidate_selector.predecessor_codebook": (vocabulary, _RANK),
        "candidate_selector.successor_codebook": (vocabulary, _RANK),
    }
    for layer in range(_LAYERS):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in _layer(hidden).items()}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(dflash2_config(hidden, vocabulary, positions)))
    tensors = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items() if name != without}
    save_file(tensors, folder / "model.safetensors")
    return folder


def _layer(hidden):
    shapes = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (1024, hidden),
        "self_attn.k_proj.weight": (512, hidden),
        "self_attn.v_proj.weight": (512, hidden),
        "self_attn.o_proj.weight": (hidden, 1024),
        "self_attn.q_norm.weight": (128,),
        "self_attn.k_norm.weight": (128,),
        "mlp.gate_proj.weight": (2 * hidden, hidden),
        "mlp.up_proj.weight": (2 * hidden, hidden),
        "mlp.down_proj.weight": (hidden, 2 * hidden),
    }
    for conv in ("attention_conv", "mlp_conv"):
        shapes[f"{conv}.base_kernel"] = (2, _CONV_TAPS, hidden)
        shapes[f"{conv}.kernel_projection.weight"] = (2 * _CONV_TAPS * hidden // _CONV_GROUP, hidden)
    return shapes
