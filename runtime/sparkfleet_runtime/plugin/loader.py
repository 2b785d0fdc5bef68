"""Hands vLLM the retained tensors and nothing else, and makes sure that they fill the model.

vLLM's own loader would read the expert shards too, or miss the ones under retained/. A drafter comes through
here as well, whether it is the artifact's MTP layer or a model of its own.
"""

import math
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import get_pp_group
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from sparkfleet_runtime.artifact import Artifact, ArtifactError, open_artifact
from sparkfleet_runtime.artifact.glm import EMBEDDING, LAYERS
from sparkfleet_runtime.artifact.index import layer_prefix
from sparkfleet_runtime.plugin.drafting import is_mtp, skip_unused_rows
from sparkfleet_runtime.plugin.launch import QUANTIZATION_INT8
from sparkfleet_runtime.plugin.pipeline import join_stages
from sparkfleet_runtime.wording import some

_LAYER = re.compile(rf"{re.escape(LAYERS)}(\d+)\.")
_NAMED = 5
# A drafter that lacks these takes the model's once it is loaded, or does without.
_OPTIONAL_IN_DRAFTERS = ("embed_tokens", "lm_head", "shared_head.head", "mask_embedding")


class RetainedLoader(BaseModelLoader):  # type: ignore[misc]
    _is_drafter = False
    _eight_bits = False
    _in_pipeline = False

    def download_model(self, model_config: ModelConfig) -> None:
        """Nothing to do: an artifact is a folder on the node."""

    def load_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> Any:
        speculative = vllm_config.speculative_config
        target = speculative.target_model_config if speculative else model_config
        self._is_drafter = is_mtp(model_config) or model_config.model != target.model
        self._eight_bits = target.quantization == QUANTIZATION_INT8
        self._in_pipeline = vllm_config.parallel_config.pipeline_parallel_size > 1
        model = super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
        if is_mtp(model_config):
            skip_unused_rows(model)
        if self._in_pipeline and not self._is_drafter:
            join_stages(model)
        return model

    @torch.no_grad()
    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        self.fill(model, model_config)
        if self._eight_bits:
            # Imported here, so that a vLLM with another Marlin still serves in 16 bits.
            from sparkfleet_runtime.plugin.int8.linear import quantize_linears

            quantize_linears(model)

    def fill(self, model: Any, model_config: ModelConfig) -> None:
        # vLLM tracks by name, so to it a fused parameter is loaded once any one of its parts is.
        for parameter in _floats(model).values():
            parameter.fill_(math.nan)
        model.load_weights(self.get_all_weights(model_config, model))
        unsound = []
        for name, parameter in _floats(model).items():
            if self._may_lack(name) and parameter.isnan().all():
                parameter.zero_()
            elif not _is_finite(parameter):
                unsound.append(name)
        if unsound:
            raise ArtifactError(
                f"{model_config.model}: weights are missing, NaN or infinite for all or part of "
                f"{some(unsound, most=_NAMED)}. Download the artifact again."
            )

    def _may_lack(self, name: str) -> bool:
        # A drafter runs on the last stage, and the model's embedding is on the first.
        if self._in_pipeline and "embed_tokens" in name:
            return False
        return self._is_drafter and _is_optional(name)

    def get_all_weights(self, model_config: ModelConfig, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        if self._is_drafter and not is_mtp(model_config):
            stock = DefaultModelLoader(replace(self.load_config, load_format="safetensors"))
            yield from stock.get_all_weights(model_config, model)
            return
        artifact = open_artifact(model_config.model)
        read = []
        for shard, stored in artifact.retained_tensors().items():
            if is_mtp(model_config):
                names = _for_mtp(artifact, stored, self._in_pipeline)
            else:
                names = _for_stage(artifact, stored)
            if not names:
                continue
            read.append(shard)
            with safe_open(shard, framework="pt") as file:
                for name in sorted(names):
                    yield names[name], file.get_tensor(name)
        for shard in read:
            _release(shard)


def _for_stage(artifact: Artifact, stored: Collection[str]) -> dict[str, str]:
    """Each stored name that this rank's stage needs, with the name under which vLLM gets it.

    No stage holds the MTP layer, which is up to 14 GiB of GLM-5.3-Flash.
    """
    group = get_pp_group()
    layers = range(*get_pp_indices(artifact.config.num_layers, group.rank_in_group, group.world_size))
    return {name: name for name in stored if _layer_of(name) is None or _layer_of(name) in layers}


def _for_mtp(artifact: Artifact, stored: Collection[str], with_embedding: bool) -> dict[str, str]:
    """As `_for_stage`. vLLM takes an embedding for the drafter only as a part of the MTP layer."""
    layer = artifact.config.num_layers
    names = {name: name for name in stored if _layer_of(name) == layer and not _is_optional(name)}
    if with_embedding and EMBEDDING in stored:
        names[EMBEDDING] = f"{layer_prefix(layer)}embed_tokens.weight"
    return names


def _layer_of(name: str) -> int | None:
    match = _LAYER.match(name)
    return int(match[1]) if match else None


def _floats(model: nn.Module) -> dict[str, nn.Parameter]:
    """Without scalars: those are the cache's scales, which have defaults."""
    floats = {}
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.dim() and parameter.numel():
            floats[name] = parameter
    return floats


def _is_optional(name: str) -> bool:
    return any(part in name for part in _OPTIONAL_IN_DRAFTERS)


def _is_finite(parameter: Tensor) -> bool:
    # The two extremes tell, where `isfinite` would allocate a mask of up to a gigabyte.
    values = parameter.float() if parameter.element_size() == 1 else parameter
    least, greatest = values.aminmax()
    return math.isfinite(least) and math.isfinite(greatest)


def _release(shard: Path) -> None:
    """Drop its cached pages before the experts load: on a Spark they take the GPU's memory."""
    with shard.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
