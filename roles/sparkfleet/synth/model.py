"""The sizes of a synthetic model, and its config.json."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkfleet.synth.tokenizer import SPECIAL_IDS
from sparkfleet_runtime.artifact.listings import TIERS
from sparkfleet_runtime.artifact.mtp import MtpExperts
from sparkfleet_runtime.artifact.ranks import HADAMARD, STORED_SLICES
from sparkfleet_runtime.errors import InputError

Ks = tuple[int, int, int]  # gate, up, down
Tiers = Mapping[int | Ks, int]

VOCABULARY = 320
DENSE_LAYERS = 3
CONV_KERNEL = 4
INDEX_DIM = 128
STREAMS = 4  # of the mHC residual
VISION, PATCH = 256, 14


@dataclass(frozen=True)
class Widths:
    """The dimensions of attention and of the dense layers."""

    heads: int
    query_rank: int
    latent_rank: int
    mla_dim: int
    kda_dim: int
    index_heads: int
    index_pool: int
    vision_heads: int  # vLLM cuts the tower among the ranks even where it leaves it out
    dense: int
    context: int
    swiglu_limit: float


# One head for each rank, and a limit that is low enough to bite on activations of deviation 1.
TINY = Widths(
    heads=4,
    query_rank=64,
    latent_rank=64,
    mla_dim=64,
    kda_dim=32,
    index_heads=4,
    index_pool=16,
    vision_heads=4,
    dense=512,
    context=2048,
    swiglu_limit=1.5,
)
# vLLM's CUDA attention has kernels for no others.
REAL = Widths(
    heads=64,
    query_rank=1536,
    latent_rank=512,
    mla_dim=256,
    kda_dim=128,
    index_heads=32,
    index_pool=4,
    vision_heads=16,
    dense=12288,
    context=1048576,
    swiglu_limit=10.0,
)


@dataclass(frozen=True)
class Model:
    seed: int
    experts: int
    hidden: int
    width: int
    layers: int
    tiers: Tiers
    mtp: MtpExperts | None = None
    widths: Widths = TINY

    def __post_init__(self) -> None:
        rules = {
            "seed must not be negative": self.seed >= 0,
            "experts must be from 2 to 4096": 2 <= self.experts <= 4096,
            f"hidden must be a multiple of {HADAMARD}": self.hidden > 0 and not self.hidden % HADAMARD,
            f"width must be a multiple of {HADAMARD * STORED_SLICES}": (
                self.width > 0 and not self.width % (HADAMARD * STORED_SLICES)
            ),
            f"layers must be more than the {DENSE_LAYERS} dense ones": self.layers > DENSE_LAYERS,
            "tiers must have K of 2, 3 or 4": all(k in TIERS for key in self.tiers for k in _ks(key)),
            "tiers must add up to the experts": sum(max(n, 0) for n in self.tiers.values()) == self.experts,
            "mtp must be bf16, exl3 or None": self.mtp in ("bf16", "exl3", None),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise InputError(f"Cannot make this model: {broken[0]}.")

    @property
    def moe_layers(self) -> range:
        return range(DENSE_LAYERS, self.layers)

    @property
    def packed_layers(self) -> range:
        """The MTP layer follows the last one."""
        return range(DENSE_LAYERS, self.layers + 1 if self.mtp == "exl3" else self.layers)

    def random(self, subject: str) -> np.random.Generator:
        """A stream of its own for each subject, so that the order of writing does not matter."""
        return np.random.default_rng([self.seed, zlib.crc32(subject.encode())])

    def expert_ks(self, layer: int) -> list[Ks]:
        """The tiers, dealt out differently in each layer."""
        ks = sorted(_ks(key) for key, count in self.tiers.items() for _ in range(count))
        return [ks[place] for place in self.random(f"tiers of {layer}").permutation(self.experts)]

    def config(self) -> dict[str, Any]:
        """Keys left out keep transformers' defaults, which are those of the real model."""
        return {
            "architectures": ["Glm5NextForConditionalGeneration"],
            "model_type": "glm5_next",
            "dtype": "bfloat16",
            "tie_word_embeddings": False,
            "image_token_id": SPECIAL_IDS["<|image|>"],
            "video_token_id": SPECIAL_IDS["<|video|>"],
            "image_start_token_id": SPECIAL_IDS["<|begin_of_image|>"],
            "image_end_token_id": SPECIAL_IDS["<|end_of_image|>"],
            "video_start_token_id": SPECIAL_IDS["<|begin_of_video|>"],
            "video_end_token_id": SPECIAL_IDS["<|end_of_video|>"],
            "text_config": self._text_config(),
            "vision_config": {
                "model_type": "glm5_next_vision",
                "depth": 1,
                "num_heads": self.widths.vision_heads,
                "patch_size": PATCH,
                "hidden_size": VISION,
                "intermediate_size": VISION,
                "projection_intermediate_size": VISION,
                "out_hidden_size": self.hidden,
            },
        }

    def _text_config(self) -> dict[str, Any]:
        widths = self.widths
        return {
            "model_type": "glm5_next_text",
            "dtype": "bfloat16",
            "vocab_size": VOCABULARY,
            "eos_token_id": SPECIAL_IDS["<eos>"],
            "pad_token_id": SPECIAL_IDS["<pad>"],
            "max_position_embeddings": widths.context,
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "first_k_dense_replace": DENSE_LAYERS,
            "mlp_layer_types": ["dense"] * DENSE_LAYERS + ["sparse"] * len(self.moe_layers),
            "intermediate_size": widths.dense,
            "moe_intermediate_size": self.width,
            "n_routed_experts": self.experts,
            "num_experts_per_tok": min(8, self.experts),
            "swiglu_limit": widths.swiglu_limit,
            **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), widths.heads),
            "q_lora_rank": widths.query_rank,
            "kv_lora_rank": widths.latent_rank,
            **dict.fromkeys(("qk_nope_head_dim", "v_head_dim"), widths.mla_dim),
            "index_n_heads": widths.index_heads,
            "index_head_dim": INDEX_DIM,
            "index_kpool": widths.index_pool,
            "linear_num_heads": widths.heads,
            "linear_head_dim": widths.kda_dim,
            "linear_conv_kernel_dim": CONV_KERNEL,
            "hc_mult": STREAMS,
            **({"num_nextn_predict_layers": 1, "index_share_for_mtp_iteration": True} if self.mtp else {}),
            **({"moe_router_dtype": "float32"} if widths is REAL else {}),
            # vLLM reads these, and transformers has no default for them.
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
            "mhc": True,
            "mla_use_nope": True,
            "indexer_rope_interleave": True,
        }


def spread_tiers(shares: Tiers, experts: int) -> Tiers:
    """Numbers of experts in the proportions of `shares`."""
    tiers = {key: experts * share // sum(shares.values()) for key, share in shares.items()}
    tiers[next(iter(tiers))] += experts - sum(tiers.values())
    return tiers


def _ks(key: int | Ks) -> Ks:
    return (key, key, key) if isinstance(key, int) else key
