"""GLM-5.3-Flash, in any format: its launch defaults, and its small model."""

from typing import Any

from sparkfleet.models import sizes
from sparkfleet.models.model import PLAIN_DUMMY_ARGUMENTS, SMALL_LIMITS, Family, LayerCache, Model, SmallModel
from sparkfleet.site import engine_flags
from sparkfleet_runtime.artifact.config import PUBLISHED_WIDTH, Config
from sparkfleet_runtime.artifact.glm import ARCHITECTURES, MODEL_TYPES, is_glm
from sparkfleet_runtime.artifact.ranks import HADAMARD
from sparkfleet_runtime.artifact.summary import Summary
from sparkfleet_runtime.node.state import Parallelism
from sparkfleet_runtime.plugin.launch import DUMMY_ARGUMENTS, PREFILL_CHUNK

_REASONING = ("--reasoning-parser", "glm45")
_TOOLS = ("--tool-call-parser", "glm47")

_DEFAULTS = {
    "cuda": (
        # With these two, 16 GiB of cache hold 8 full contexts, or 7 with drafting.
        *("--kv-cache-dtype", "fp8"),
        *("--max-model-len", "262144"),
        *("--max-num-batched-tokens", str(PREFILL_CHUNK)),
        # vLLM prepares its images only in the Rust frontend, which would not ask for the API key.
        "--language-model-only",
        *_REASONING,
        *_TOOLS,
        "--enable-auto-tool-choice",
    ),
    # The sandbox's patched attention is dense, has no vision tower and keeps no prefix states.
    "cpu": ("--max-model-len", "512", "--language-model-only", "--no-enable-prefix-caching"),
}

# The bundled patches that it needs on a GB10.
PATCHES = ("vllm-sm12x-no-pdl", "vllm-glm-topk-fill", "vllm-glm-pool-bounds")

_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads", "linear_num_heads")
_WIDTHS = ("intermediate_size", "moe_intermediate_size")
_HEADS, _SMALL_HEADS = 64, 4
# A token's latent in the one layout that a Spark has, and its part of the indexer's pooled keys.
_LATENT_BYTES, _INDEX_BYTES = 528, 33
_SELECTED_TOKENS = 2048
_HEAD_STATE_BYTES = 128 * 128 * 4
_ATTENTION_PERIOD = 4

# What differs from transformers' defaults, which are the real model's. On a GPU nothing does, since
# kernels are compiled by shape.
_SMALL_SIZES: dict[str, dict[str, int]] = {
    "cuda": {},
    "cpu": {
        **dict.fromkeys(("hidden_size", "vocab_size"), 256),
        **dict.fromkeys(_WIDTHS, _SMALL_HEADS * HADAMARD),
        **dict.fromkeys(_HEAD_COUNTS, _SMALL_HEADS),
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"), 64),
        "linear_head_dim": 32,
        "n_routed_experts": 12,
        "pad_token_id": 0,
    },
}
_SMALL_STAGE = ["dense", "dense", "dense", "sparse"]
# On a GPU the prompt outgrows the 2,048 tokens that sparse attention selects.
_SMALL_PROMPT = {"cuda": 3000, "cpu": 8}


def _small_model(model: Model, parallelism: Parallelism) -> SmallModel:
    """Each stage is the first four layers, which have one of every kind. Drafting adds the MTP layer."""
    device = model.device
    text: dict[str, Any] = {
        "model_type": MODEL_TYPES[1],
        "dtype": "bfloat16",
        "num_hidden_layers": len(_SMALL_STAGE) * parallelism.pipeline,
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
    if parallelism.pipeline > 1:
        text["mlp_layer_types"] = _SMALL_STAGE * parallelism.pipeline
    if device == "cpu" and parallelism.tensor > _SMALL_HEADS:
        text |= dict.fromkeys(_HEAD_COUNTS, parallelism.tensor)
        text |= dict.fromkeys(_WIDTHS, parallelism.tensor * HADAMARD)
    config = {"architectures": [ARCHITECTURES[0]], "model_type": MODEL_TYPES[0], "text_config": text}
    loading: tuple[str, ...] = DUMMY_ARGUMENTS
    if not model.exl3:
        loading = PLAIN_DUMMY_ARGUMENTS
        if quantization := model.config.get("quantization_config"):
            config["quantization_config"] = quantization
    return SmallModel(config, loading, _SMALL_PROMPT[device], SMALL_LIMITS[device])


def _layer_caches(config: dict[str, Any], ranks: int, dtype: str) -> list[LayerCache]:
    """Every rank keeps the whole latent, and the state of its own linear heads."""
    layers = sizes.size(config, sizes.LAYERS) or Config.num_layers
    heads = max(sizes.linear_heads(config), default=_HEADS)
    sparse = LayerCache(_LATENT_BYTES + _INDEX_BYTES, selected=_SELECTED_TOKENS, index_bytes=_INDEX_BYTES)
    caches = []
    for layer in range(1, layers + 1):
        if layer % _ATTENTION_PERIOD == 0:
            caches.append(sparse)
        else:
            caches.append(LayerCache(state_bytes=heads // ranks * _HEAD_STATE_BYTES))
    return caches


def mtp_part(summary: Summary) -> int:
    """Estimates how many of the shards' bytes are the MTP layer's."""
    config = summary["config"]
    if summary["mtp_experts"] == "exl3":
        return summary["weight_bytes"] // ((sizes.size(config, sizes.LAYERS) or Config.num_layers) + 1)
    experts = sizes.size(config, sizes.EXPERTS) or Config.num_experts
    hidden = sizes.size(config, sizes.HIDDEN) or Config.hidden_size
    width = sizes.size(config, ("moe_intermediate_size",)) or PUBLISHED_WIDTH
    return min(experts * 3 * hidden * width * 2, summary["weight_bytes"])


def flag_names() -> str:
    return ", ".join(flag.name for flag in engine_flags.parse(_DEFAULTS["cuda"]))


FAMILY = Family(
    is_glm,
    "glm-5.3-flash",
    _DEFAULTS,
    _small_model,
    _layer_caches,
    parsers=(_REASONING, _TOOLS),
    pipeline_needs_plugin=True,
)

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
