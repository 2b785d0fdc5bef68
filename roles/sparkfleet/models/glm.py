"""GLM-5.3-Flash, in any format: its launch defaults, and its small model."""

from typing import Any

from sparkfleet.models.model import PLAIN_DUMMY_ARGUMENTS, SMALL_LIMITS, Family, SmallModel
from sparkfleet.site import engine_flags
from sparkfleet_runtime.artifact.glm import ARCHITECTURES, MODEL_TYPES, is_glm
from sparkfleet_runtime.artifact.summary import Summary
from sparkfleet_runtime.plugin.launch import DUMMY_ARGUMENTS, PREFILL_CHUNK

_REASONING = ("--reasoning-parser", "glm45")
_TOOLS = ("--tool-call-parser", "glm47")

_DEFAULTS = {
    "cuda": (
        # With these two, the stack's 16 GiB of cache hold 8 full contexts, or 7 with drafting.
        *("--kv-cache-dtype", "fp8"),
        *("--max-model-len", "262144"),
        *("--max-num-batched-tokens", str(PREFILL_CHUNK)),
        # No check covers the vision tower.
        "--language-model-only",
        *_REASONING,
        *_TOOLS,
        "--enable-auto-tool-choice",
    ),
    # The sandbox's patched attention is dense, has no vision tower and keeps no prefix states.
    "cpu": ("--max-model-len", "512", "--language-model-only", "--no-enable-prefix-caching"),
}

# What differs from transformers' defaults, which are the real model's. On a GPU nothing does, since
# kernels are compiled by shape.
_SMALL_SIZES: dict[str, dict[str, int]] = {
    "cuda": {},
    "cpu": {
        **dict.fromkeys(("hidden_size", "vocab_size"), 256),
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 512),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "linear_num_heads"), 4),
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"), 64),
        "linear_head_dim": 32,
        "n_routed_experts": 12,
        "pad_token_id": 0,
    },
}
# On a GPU the prompt outgrows the 2,048 tokens that sparse attention selects.
_SMALL_PROMPT = {"cuda": 3000, "cpu": 8}


def _small_model(summary: Summary, device: str) -> SmallModel:
    """The first four layers, which have one of every kind. The check that drafts adds the MTP layer."""
    text: dict[str, Any] = {
        "model_type": MODEL_TYPES[1],
        "dtype": "bfloat16",
        "num_hidden_layers": 4,
        "index_kpool": 4,
        "index_share_for_mtp_iteration": True,
        "moe_router_dtype": "float32",
        # vLLM reads these, and transformers has no default for them.
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "mhc": True,
        "mla_use_nope": True,
        "indexer_rope_interleave": True,
        **_SMALL_SIZES[device],
    }
    config = {"architectures": [ARCHITECTURES[0]], "model_type": MODEL_TYPES[0], "text_config": text}
    loading: tuple[str, ...] = DUMMY_ARGUMENTS
    if not summary["exl3"]:
        loading = PLAIN_DUMMY_ARGUMENTS
        if quantization := summary["config"].get("quantization_config"):
            config["quantization_config"] = quantization
    return SmallModel(config, loading, _SMALL_PROMPT[device], SMALL_LIMITS[device])


def flag_names() -> str:
    return ", ".join(flag.name for flag in engine_flags.parse(_DEFAULTS["cuda"]))


FAMILY = Family(is_glm, "glm-5.3-flash", _DEFAULTS, _small_model, parsers=(_REASONING, _TOOLS))

# As the published EXL3 releases are.
PUBLISHED = Summary(
    config={"architectures": [ARCHITECTURES[0]], "model_type": MODEL_TYPES[0]},
    exl3=True,
    weight_bytes=0,
    tensor_sizes=[1, 2, 4, 8],
    mtp_experts="bf16",
    mtp_bytes=0,
    mtp_absence="",
    tokenizer=True,
    own_tokenizer_class=None,
    chat_template=True,
)
