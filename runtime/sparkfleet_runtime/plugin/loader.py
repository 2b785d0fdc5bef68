"""Hands vLLM the retained tensors and nothing else, and makes sure that they fill the model.

vLLM's own loader would read the expert shards too, or miss the ones under retained/.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from sparkfleet_runtime.artifact import ArtifactError, open_artifact

_LAYER = re.compile(r"model\.language_model\.layers\.(\d+)\.")
_NAMED = 5


class RetainedLoader(BaseModelLoader):  # type: ignore[misc]
    def download_model(self, model_config: ModelConfig) -> None:
        """Nothing to do: an artifact is a folder on the node."""

    def get_all_weights(self, model_config: ModelConfig, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        for shard, names in _wanted(model_config).items():
            with safe_open(shard, framework="pt") as file:
                yield from ((name, file.get_tensor(name)) for name in names)

    @torch.no_grad()
    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        # vLLM tracks by name, so to it a fused parameter is loaded once any one of its parts is.
        for parameter in _floats(model).values():
            parameter.fill_(math.nan)
        model.load_weights(self.get_all_weights(model_config, model))
        for shard in _wanted(model_config):
            _release(shard)
        if unfilled := [name for name, parameter in _floats(model).items() if parameter.max().isnan()]:
            more = f" and {len(unfilled) - _NAMED} more" if unfilled[_NAMED:] else ""
            raise ArtifactError(
                f"{model_config.model}: weights are missing or NaN for all or part of "
                f"{', '.join(unfilled[:_NAMED])}{more}. Download the artifact again."
            )


def _wanted(model_config: ModelConfig) -> dict[Path, list[str]]:
    """Without the MTP layer, which is 14 GiB of GLM-5.3-Flash and is never served."""
    artifact = open_artifact(model_config.model)

    def served(name: str) -> bool:
        layer = _LAYER.match(name)
        return not layer or int(layer[1]) < artifact.config.num_layers

    shards = {shard: sorted(filter(served, names)) for shard, names in artifact.retained_tensors().items()}
    return {shard: names for shard, names in shards.items() if names}


def _floats(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.is_floating_point() and p.numel()}


def _release(shard: Path) -> None:
    """Drop its cached pages before the experts load: on a Spark they take the GPU's memory."""
    with shard.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
