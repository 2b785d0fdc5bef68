"""Lets GLM-5.3-Flash run as a pipeline, which vLLM's own class cannot.

Between layers the model keeps several residual streams (mHC), and each layer leaves it to the next to mix its
output into them. vLLM's class has no buffer for the streams, and drops that last mixing at a stage's end.
Here a stage does it itself, and sends the streams alone. The next one starts from them, as the first layer
does from the embedding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.sequence import IntermediateTensors

_STATES = "hidden_states"

_LayerOutput = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # output, streams, and their mixes


def join_stages(model: Any) -> None:
    """`model` holds this rank's stage."""
    decoder = getattr(model, "language_model", model).model
    model.make_empty_intermediate_tensors = partial(_buffers, decoder.config)
    decoder.forward = partial(_run_stage, decoder.forward)
    if not get_pp_group().is_last_rank:
        decoder.layers[decoder.end_layer - 1].register_forward_hook(_mix_into_streams)


def _buffers(config: Any, batch_size: int, dtype: torch.dtype, device: torch.device) -> IntermediateTensors:
    streams = (config.hc_mult,) if config.mhc else ()
    shape = (batch_size, *streams, config.hidden_size)
    return IntermediateTensors({_STATES: torch.zeros(shape, dtype=dtype, device=device)})


def _run_stage(
    forward: Callable[..., Any],
    input_ids: Tensor | None,
    positions: Tensor,
    intermediate_tensors: IntermediateTensors | None,
    inputs_embeds: Tensor | None = None,
    **options: Any,
) -> Any:
    received = None
    if intermediate_tensors is not None:
        # vLLM's class asks for a residual too, which no layer reads at a stage's start.
        received = IntermediateTensors({_STATES: intermediate_tensors[_STATES], "residual": None})
    output = forward(input_ids, positions, received, inputs_embeds, **options)
    if isinstance(output, IntermediateTensors):
        return IntermediateTensors({_STATES: output[_STATES]})
    return output


def _mix_into_streams(layer: Any, inputs: object, output: _LayerOutput) -> _LayerOutput:
    states, streams, post, comb = output
    if post is not None:
        states = layer.hc_post(states, streams, post, comb)
    return states, None, None, None
