"""Random weights for the node's check and the benchmarks, through the real loader's steps.

vLLM's own are all within 0.001, norms included. Every token would then take the same experts, and no kernel
would meet values of a real size.
"""

import zlib
from typing import Any

import torch
from torch import Tensor
from vllm.config import ModelConfig

from sparkfleet_runtime.plugin.loader import RetainedLoader

# What a layer adds stays smaller than the embedding, so that tokens remain unlike each other.
_BRANCH_SIZE = 0.3
_BRANCH_ENDS = ("o_proj.weight", "down_proj.weight", "w2_weight")


class DummyLoader(RetainedLoader):
    def fill(self, model: Any, model_config: ModelConfig) -> None:
        for name, parameter in model.named_parameters():
            if parameter.is_floating_point() and parameter.dim():
                parameter.copy_(_values(name, parameter))


def _values(name: str, like: Tensor) -> Tensor:
    dtype = like.dtype if like.element_size() > 1 else torch.float32
    values = torch.empty_like(like, dtype=dtype)
    if name.endswith((".bias", "correction_bias", "A_log")):
        return values.zero_()
    if name.endswith("_scale"):
        return values.fill_(_BRANCH_SIZE)
    if name.endswith(".weight") and like.dim() == 1:
        return values.fill_(1)

    size = like.shape[-1] ** -0.5
    if like.dim() == 1 or "embed_tokens" in name:
        size = 1.0
    elif name.endswith(_BRANCH_ENDS):
        size *= _BRANCH_SIZE
    # Seeded by name, since the ranks must agree on what they all hold, such as the router.
    generator = torch.Generator(like.device).manual_seed(zlib.crc32(name.encode()))
    return values.normal_(0, size, generator=generator)
