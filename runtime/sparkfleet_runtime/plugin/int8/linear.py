"""Turns a loaded model's linear layers into int8, and multiplies by them."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.utils.torch_utils import direct_register_custom_op

from sparkfleet_runtime.plugin.int8 import marlin, packing
from sparkfleet_runtime.plugin.int8.packing import Packed

# From this many rows on, arithmetic outweighs bytes, and cuBLAS is faster at it than Marlin.
LONG_BATCH = 512

# By name, because vLLM reads some others' weights directly: kv_b_proj, the router and the indexer's keys.
_LAYERS = {
    *("in_proj_qkvbfg_a", "f_b_proj", "g_b_proj", "o_proj"),
    *("fused_qkv_a_proj", "q_b_proj", "wq_b"),
    *("gate_up_proj", "down_proj", "lm_head"),
    # Only drafters have these.
    *("eh_proj", "qkv_proj", "fc", "kernel_projection"),
}


def quantize_linears(model: nn.Module) -> None:
    """Each layer's weight is replaced in turn, so no second copy of the model is ever held."""
    for name, layer in list(model.named_modules()):
        if not _is_wanted(name, layer):
            continue
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, _Int8Linear(layer))
        else:
            _quantize(layer)


def _is_wanted(name: str, layer: Any) -> bool:
    words = name.split(".")
    if words[-1] not in _LAYERS or "visual" in words:
        return False
    method = getattr(layer, "quant_method", None)
    unquantized = isinstance(method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod)
    return (unquantized or isinstance(layer, nn.Linear)) and packing.fits(layer.weight)


def _quantize(layer: Any) -> None:
    outputs = len(layer.weight)
    packed = packing.pack(layer.weight.data)
    layer.weight = nn.Parameter(packed.codes, requires_grad=False)
    layer.weight_scale = nn.Parameter(packed.scales, requires_grad=False)
    on_marlin = layer.weight.is_cuda and marlin.runs(layer.weight.device, packed.scales.dtype)
    layer.quant_method = Int8LinearMethod(outputs, on_marlin)


class Int8LinearMethod(QuantizeMethodBase):  # type: ignore[misc]
    def __init__(self, outputs: int, on_marlin: bool) -> None:
        self._outputs = outputs
        self._on_marlin = on_marlin

    def create_weights(self, layer: nn.Module, *sizes: Any, **attributes: Any) -> None:
        """Never called: a layer gets this method only once its weights are loaded and checked."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = torch.ops.vllm.sparkfleet_int8(
            x, layer.weight, layer.weight_scale, self._outputs, self._on_marlin
        )
        return out if bias is None else out + bias


class _Int8Linear(nn.Module):
    """Stands for a plain `nn.Linear`, which would not ask a method."""

    quant_method: Int8LinearMethod

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        _quantize(self)

    def forward(self, x: Tensor) -> Tensor:
        return self.quant_method.apply(self, x, self.bias)


def multiply(x: Tensor, codes: Tensor, scales: Tensor, outputs: int, on_marlin: bool) -> Tensor:
    packed = Packed(codes, scales)
    if not x.is_cuda:
        return nn.functional.linear(x, packing.widen(packed)[:outputs])
    # Imported here, since a stack for CPUs has no Triton.
    from sparkfleet_runtime.plugin.int8 import kernels

    rows = x.reshape(-1, x.shape[-1])
    if len(rows) >= LONG_BATCH:
        return nn.functional.linear(x, kernels.widen(packed)[:outputs])
    padded = marlin.multiply(rows, packed) if on_marlin else kernels.multiply(rows, packed)
    return padded[:, :outputs].contiguous().view(*x.shape[:-1], outputs)


def _shape_of_product(x: Tensor, codes: Tensor, scales: Tensor, outputs: int, on_marlin: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


# As an operator it stays whole under torch.compile, which would settle on one branch for every batch.
direct_register_custom_op("sparkfleet_int8", multiply, fake_impl=_shape_of_product)
