"""The quantization method, as vLLM sees it: the routed experts are ours, every other layer is plain."""

from typing import Any, Self

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from sparkfleet_runtime.plugin.launch import QUANTIZATION, QUANTIZATION_INT8


class EXL3Config(QuantizationConfig):  # type: ignore[misc]
    """Holds no settings: K is read from each trellis, and published configs misstate the rest."""

    name = QUANTIZATION

    def get_name(self) -> str:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # each backend knows what it needs

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """The launch decides, whatever name the publisher gave to `quant_method`."""
        return cls.name if user_quant == cls.name else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        # Imported here, since only workers build layers.
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from sparkfleet_runtime.plugin.method import EXL3MoEMethod, is_exl3

        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod()
        if not isinstance(layer, RoutedExperts):
            return None
        if is_exl3(prefix):
            return EXL3MoEMethod(layer.moe_config, prefix)
        return self._method_for_bf16_experts(layer)

    def _method_for_bf16_experts(self, layer: Any) -> QuantizeMethodBase | None:
        """None leaves them to vLLM's own."""
        return None


class EXL3Int8Config(EXL3Config):
    """Linear layers load as plain ones here too. The loader quantises them, once it has checked them."""

    name = QUANTIZATION_INT8

    def _method_for_bf16_experts(self, layer: Any) -> QuantizeMethodBase | None:
        from sparkfleet_runtime.plugin.int8.experts import Int8MoEMethod

        return Int8MoEMethod(layer.moe_config)
