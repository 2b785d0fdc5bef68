"""One routed layer's experts. Router, shared expert and all-reduce stay with vLLM."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index

from sparkfleet_runtime.artifact import open_artifact
from sparkfleet_runtime.experts import TPRankEXL3Experts
from sparkfleet_runtime.experts.backends import choose
from sparkfleet_runtime.experts.samples import random_experts
from sparkfleet_runtime.plugin.engine import backend_name, logger
from sparkfleet_runtime.plugin.launch import DUMMY_FORMAT, DUMMY_MTP_EXPERTS

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # states, ids, weights


def is_exl3(prefix: str) -> bool:
    """Whether a layer of the model being built has EXL3 experts. Only the MTP layer may have others."""
    config = get_current_vllm_config()
    model = config.model_config
    if extract_layer_index(prefix) < model.hf_text_config.num_hidden_layers:
        return True
    if config.load_config.load_format == DUMMY_FORMAT:
        return getattr(model.hf_config, DUMMY_MTP_EXPERTS, None) == "exl3"
    return open_artifact(model.model).mtp_experts == "exl3"


class RoutedMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Computes with `experts`, which a subclass sets once the weights are loaded."""

    experts: Experts

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """None: vLLM's own kernels are not used."""

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """This rank's part of the routed sum, [tokens, hidden]. The weights include the routed scale."""
        return self.experts(x, topk_ids, topk_weights)


class EXL3MoEMethod(RoutedMethod):
    def __init__(self, moe: FusedMoEConfig, prefix: str) -> None:
        super().__init__(moe)
        config = get_current_vllm_config()
        self._root, self._dtype = config.model_config.model, config.model_config.dtype
        self._dummy = config.load_config.load_format == DUMMY_FORMAT
        self._device = config.device_config.device
        self._layer = extract_layer_index(prefix)
        self._backend = choose(backend_name(), self._device)
        logger.info_once("The routed experts run on the backend %s.", self._backend.name)

    def create_weights(self, layer: RoutedExperts, *sizes: Any, **attributes: Any) -> None:
        """No parameters: each expert's size depends on its K, which only the artifact knows."""

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self.experts = (self._random if self._dummy else self._stored)(layer.swiglu_limit)

    def _stored(self, limit: float | None) -> Experts:
        return TPRankEXL3Experts(
            self._root,
            self._layer,
            self.moe.tp_rank,
            self._device,
            out_dtype=self._dtype,
            swiglu_limit=limit,
            backend=self._backend.name,
            tp_size=self.moe.tp_size,
        )

    def _random(self, limit: float | None) -> Experts:
        moe = self.moe
        k = [2 + expert % 3 for expert in range(moe.num_experts)]
        seed = self._layer * moe.tp_size + moe.tp_rank
        packed = random_experts(moe.hidden_dim, moe.intermediate_size_per_partition, k, self._device, seed)
        return partial(self._backend(packed, limit or math.inf), out_dtype=self._dtype)
