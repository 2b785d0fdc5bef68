"""What the check `engine` runs: GLM-5.3-Flash's first four layers, which have one of every kind."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sparkfleet_runtime.plugin.launch import DUMMY_ARGUMENTS

# The flags that choose kernels. Others may name files, ports or memory that are the real model's.
_KEPT = re.compile(
    r"--(no-)?(dtype|kv-cache-dtype|block-size|enforce-eager|enable-prefix-caching|disable-custom-all-reduce"
    r"|(attention|kernel|kda|mamba|linear)-.*|compilation-config|optimization-level|.*timeout-seconds)"
    r"|-(cc|ac|O.*)"
)
_FLAG = re.compile(r"--?[A-Za-z][\w-]*")


@dataclass(frozen=True)
class SmallModel:
    sizes: dict[str, int]  # that differ from transformers' defaults, which are the real model's
    prompt_tokens: int
    limits: dict[str, object]

    def config(self) -> dict[str, Any]:
        text = {
            "model_type": "glm5_next_text",
            "dtype": "bfloat16",
            "num_hidden_layers": 4,
            "index_kpool": 4,
            "moe_router_dtype": "float32",
            # vLLM reads these, and transformers has no default for them.
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
            **dict.fromkeys(("mhc", "mla_use_nope", "indexer_rope_interleave"), True),
        }
        return {
            "architectures": ["Glm5NextForConditionalGeneration"],
            "model_type": "glm5_next",
            "text_config": text | self.sizes,
        }

    def arguments(self, serving: Sequence[str]) -> list[str]:
        limits = [f"--{name}={value}" for name, value in self.limits.items()]
        return [*DUMMY_ARGUMENTS, *_kept(serving), *limits]


def _kept(words: Sequence[str]) -> Iterator[str]:
    keeping = False
    for word in words:
        if flag := _FLAG.match(word):
            keeping = bool(_KEPT.fullmatch(flag[0].replace("_", "-")))
        if keeping:
            yield word


SMALL_MODELS = {
    # Kernels are compiled by shape, so every width is the real one. The prompt outgrows the 2,048 tokens
    # that sparse attention selects. vLLM refuses to start unless its memory fraction is free.
    "cuda": SmallModel(
        sizes={},
        prompt_tokens=3000,
        limits={
            "max-model-len": 4096,
            "max-num-seqs": 4,
            "max-num-batched-tokens": 2048,
            "kv-cache-memory-bytes": "512M",
            "gpu-memory-utilization": 0.05,
        },
    ),
    "cpu": SmallModel(
        sizes={
            **dict.fromkeys(("hidden_size", "vocab_size"), 256),
            **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 512),
            **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "linear_num_heads"), 4),
            **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"), 64),
            "linear_head_dim": 32,
            "n_routed_experts": 12,
            "pad_token_id": 0,
        },
        prompt_tokens=8,
        limits={
            "max-model-len": 64,
            "max-num-seqs": 1,
            "max-num-batched-tokens": 64,
            "kv-cache-memory-bytes": "16M",
        },
    ),
}
