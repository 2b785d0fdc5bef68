"""The model's own MTP layer, as a drafter."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import ModelConfig

from sparkfleet_runtime.plugin.method import Experts, RoutedMethod


def is_mtp(model_config: ModelConfig) -> bool:
    return "Glm5NextMTPModel" in model_config.architectures


def skip_unused_rows(drafter: Any) -> None:
    """Keeps the first drafting pass from reading experts for rows whose output vLLM throws away.

    That pass takes every row of the step, to fill its cache, but drafts from each request's last row alone.
    The experts come after the attention, so the cache does not depend on them.
    """
    # Only where later passes share the first one's attention indices does vLLM tell the two apart.
    if not getattr(drafter.config, "index_share_for_mtp_iteration", False):
        return
    for layer in drafter.model.layers.values():
        block = layer.mtp_block
        method = block.mlp.experts.routed_experts.quant_method
        if isinstance(method, RoutedMethod):
            method.experts = partial(_on_used_rows, method.experts, drafter.model, block.self_attn.mla_attn)


def _on_used_rows(
    experts: Experts, predictor: Any, attention: Any, states: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    last_rows = getattr(predictor, "prefill_rows", None)
    is_later_pass = attention.skip_topk
    if last_rows is None or is_later_pass:
        return experts(states, ids, weights)
    # The list is padded with zeros. Repeating its first row instead brings no further experts.
    rows = last_rows[: len(states)]
    rows = torch.where(rows > 0, rows, rows[:1])
    used = experts(states[rows], ids[rows], weights[rows])
    return torch.zeros_like(states).index_copy_(0, rows, used)
