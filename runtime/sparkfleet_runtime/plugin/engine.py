"""Reviews vLLM's settings before any worker starts: refuses what cannot work, and rules on CUDA graphs."""

import os
from collections.abc import Iterator

import torch
from vllm.config import VllmConfig
from vllm.distributed.utils import get_pp_indices
from vllm.logger import init_logger
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig
from vllm.platforms import current_platform

from sparkfleet_runtime.artifact import open_artifact
from sparkfleet_runtime.artifact.glm import ARCHITECTURES
from sparkfleet_runtime.artifact.ranks import size_problem
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.experts.backends import candidates, choose
from sparkfleet_runtime.plugin.launch import (
    ARGUMENTS,
    BACKEND_VARIABLE,
    DUMMY_FORMAT,
    LOAD_FORMAT,
    QUANTIZATION,
    QUANTIZATION_INT8,
)

_QUANTIZATIONS = (QUANTIZATION, QUANTIZATION_INT8)
_FORMATS = (LOAD_FORMAT, DUMMY_FORMAT)

# vLLM prints only the loggers under its own name.
logger = init_logger("vllm.sparkfleet")


def backend_name() -> str:
    return os.environ.get(BACKEND_VARIABLE) or "auto"


def review_launches() -> None:
    """Extend vLLM's hook for each architecture, which runs before it derives anything from its settings."""
    for architecture in ARCHITECTURES:
        MODELS_CONFIG_MAP[architecture] = _reviewing(
            MODELS_CONFIG_MAP.get(architecture, VerifyAndUpdateConfig)
        )


def _reviewing(hook: type[VerifyAndUpdateConfig]) -> type[VerifyAndUpdateConfig]:
    class Reviewing(hook):  # type: ignore[misc]
        @staticmethod
        def verify_and_update_config(vllm_config: VllmConfig) -> None:
            _review(vllm_config)
            hook.verify_and_update_config(vllm_config)

    return Reviewing


def _review(config: VllmConfig) -> None:
    model = config.model_config
    if model.quantization not in _QUANTIZATIONS and config.load_config.load_format not in _FORMATS:
        return
    open_artifact(model.model)  # refuses another codebook
    if refusals := list(_refusals(config)):
        raise InputError("\n".join(refusals))
    if not _capturable(backend_name()) and not model.enforce_eager:
        logger.warning("CUDA graphs are off: they cannot hold the expert backend (%s).", backend_name())
        model.enforce_eager = True


def _refusals(config: VllmConfig) -> Iterator[str]:
    model, parallel, speculative = config.model_config, config.parallel_config, config.speculative_config
    load_format = config.load_config.load_format
    if model.quantization not in _QUANTIZATIONS or load_format not in _FORMATS:
        yield f"The EXL3 experts need their own method and their own loader. Pass {' '.join(ARGUMENTS)}."
    width = model.hf_text_config.moe_intermediate_size
    if problem := size_problem(width, parallel.tensor_parallel_size):
        yield f"--tensor-parallel-size: {problem} Further ranks can form a pipeline."
    # vLLM would share the experts out over these ranks too.
    for flag, used in {
        "--enable-expert-parallel": parallel.enable_expert_parallel,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
    }.items():
        if used:
            yield f"Each tensor-parallel rank holds a slice of every EXL3 expert. Leave out {flag}."
    if getattr(model, "quantization_config", None):
        yield (
            "Weights that vLLM quantises cannot be checked for missing parts. "
            "Leave out --quantization-config, and set sparkfleet_dense_bits to 8."
        )
    drafts_with_mtp = speculative is not None and speculative.method == "mtp"
    if drafts_with_mtp and load_format == LOAD_FORMAT and open_artifact(model.model).mtp_layer is None:
        yield f"{model.model} has no MTP layer that can draft. Leave out --speculative-config."
    if parallel.pipeline_parallel_size > 1:
        yield from _pipeline_refusals(config)


def _pipeline_refusals(config: VllmConfig) -> Iterator[str]:
    kinds = config.model_config.hf_text_config.layer_types
    stages = config.parallel_config.pipeline_parallel_size
    for stage in range(stages):
        start, stop = get_pp_indices(len(kinds), stage, stages)
        # Each rank lays out its cache by its own attention layers, and all ranks must agree.
        if all(kind == "linear_attention" for kind in kinds[start:stop]):
            yield (
                f"Stage {stage} of the pipeline would hold no layer of full attention, and vLLM needs one "
                f"in each. The model's {len(kinds)} layers are too few: lower --pipeline-parallel-size."
            )
            break
    if getattr(config.speculative_config, "uses_aux_hidden_states", False):
        yield (
            "This drafter reads the hidden states of inner layers, which no stage of a pipeline passes on. "
            "Draft with the model's own MTP layer, or do without the pipeline."
        )


def _capturable(name: str) -> bool:
    # A named backend is taken at its word: probing would load CUDA into the API server.
    named, *others = candidates(name)
    return (choose(name, torch.device(current_platform.device_type)) if others else named).capturable
