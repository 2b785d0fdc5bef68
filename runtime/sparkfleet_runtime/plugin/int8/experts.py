"""The MTP layer's routed experts in int8, where the artifact stores them as BF16.

They run on our Triton kernel: vLLM's wheels hold no machine code of Marlin's MoE for an H100 or a GB10.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.utils import set_weight_attrs

from sparkfleet_runtime.plugin.int8.packing import Packed, pack
from sparkfleet_runtime.plugin.method import RoutedMethod


class Int8MoEMethod(RoutedMethod):
    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        """Named and shaped as vLLM's own, so that they are loaded and checked like any other."""
        width = intermediate_size_per_partition
        shapes = {"w13_weight": (2 * width, hidden_size), "w2_weight": (hidden_size, width)}
        for name, shape in shapes.items():
            weight = nn.Parameter(torch.empty(num_experts, *shape, dtype=params_dtype), requires_grad=False)
            set_weight_attrs(weight, attributes)
            layer.register_parameter(name, weight)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        gate_up = pack_each(layer.w13_weight)
        layer.w13_weight = nn.Parameter(gate_up.codes, requires_grad=False)
        down = pack_each(layer.w2_weight)
        layer.w2_weight = nn.Parameter(down.codes, requires_grad=False)
        self.experts = partial(routed_sum, gate_up, down, layer.swiglu_limit or math.inf)


def pack_each(weights: Tensor) -> Packed:
    """Fills one stack in place: on a lone rank, a second copy would take 4.5 GiB."""
    first = pack(weights[0])
    codes = first.codes.new_empty(len(weights), *first.codes.shape)
    scales = first.scales.new_empty(len(weights), *first.scales.shape)
    for expert, weight in enumerate(weights):
        codes[expert], scales[expert] = pack(weight)
    return Packed(codes, scales)


def routed_sum(
    gate_up: Packed, down: Packed, limit: float, states: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    # Imported here, since a stack for CPUs has no Triton.
    from sparkfleet_runtime.plugin.int8 import kernels

    tokens, top_k = ids.shape
    # A padded row names expert -1. It takes expert 0 with no weight, so that its output is still written.
    weights = weights.masked_fill(ids < 0, 0)
    blocks = moe_align_block_size(ids.clamp(min=0), kernels.ROUTED_ROWS, len(gate_up.codes))
    routing = kernels.Routing(*blocks)

    gate, up = kernels.multiply(states, gate_up, routing, repeats=top_k).chunk(2, dim=1)
    activations = nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    parts = kernels.multiply(activations, down, routing).view(tokens, top_k, -1)
    return (parts * weights[..., None]).sum(dim=1).to(states.dtype)
