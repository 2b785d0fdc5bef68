"""The module that programs call."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..artifact import open_artifact
from ..artifact.ranks import DEFAULT_TENSOR_SIZE
from ..errors import InputError, SparkfleetError
from .backends import Backend, choose
from .loading import load_experts
from .packed import GATE

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class TPRankEXL3Experts(torch.nn.Module):
    """One of `tp_size` tensor-parallel ranks of one layer's routed experts.

    `backend` is the name of the backend in use, and `capturable` whether CUDA graphs can hold it.
    `expert_integer_k[e]` is the K of expert e's gate; `projection_k[e]` has gate, up and down. Where a rank
    holds several stored slices, both speak of the first.
    """

    def __init__(
        self,
        artifact_root: str | os.PathLike[str],
        layer: int,
        tp_rank: int,
        device: torch.device | str | int,
        process_group: "dist.ProcessGroup | None" = None,
        out_dtype: torch.dtype = torch.float16,
        swiglu_limit: float | None = 10.0,
        backend: str = "auto",
        tp_size: int = DEFAULT_TENSOR_SIZE,
    ) -> None:
        super().__init__()
        limit = math.inf if swiglu_limit is None else float(swiglu_limit)
        if not limit > 0:
            raise InputError(f"swiglu_limit is {swiglu_limit}. Give a positive number, or None for no clamp.")
        if out_dtype not in _FLOATS:
            raise InputError(f"out_dtype is {out_dtype}. Use float16, bfloat16 or float32.")
        device = usable_device(device)
        chosen = choose(backend, device)
        sources = open_artifact(Path(artifact_root)).experts(layer, tp_rank, tp_size)
        slices = [load_experts(source, device) for source in sources]
        packed = slices[0]

        self.layer, self.tp_rank, self.tp_size, self.device = layer, tp_rank, tp_size, packed.device
        self.process_group, self.out_dtype, self.swiglu_limit = process_group, out_dtype, swiglu_limit
        self.backend, self.capturable = chosen.name, chosen.capturable
        self.num_experts, self.hidden_size = packed.num_experts, packed.hidden
        self.projection_k = packed.k
        self.expert_integer_k = tuple(k[GATE] for k in packed.k)
        self._slices: list[Backend] = [chosen(held, limit) for held in slices]

    @torch.no_grad()
    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, params: Any = None
    ) -> Tensor:
        """[tokens, hidden], [tokens, top_k] twice -> [tokens, hidden], summed over the group if there is one.

        An id that names no expert, such as -1 for padding, adds nothing. `params` is ignored.
        """
        if not self._slices:
            raise SparkfleetError(f"layer {self.layer}: the experts were unloaded. Construct them again.")
        if misfit := self._misfit(hidden_states, top_k_index, top_k_weights):
            raise InputError(f"layer {self.layer}: {misfit}.")
        if not top_k_index.numel():
            # Ranks see the same tokens, so all of them skip the all-reduce together.
            return hidden_states.new_zeros(hidden_states.shape, dtype=self.out_dtype)
        out = sum_of_slices(self._slices, hidden_states, top_k_index, top_k_weights, self.out_dtype)
        if self.process_group is not None:
            dist.all_reduce(out, group=self.process_group)
        return out

    def unload(self) -> None:
        """Free the weights. Scratch goes with the last layer that uses it."""
        self._slices = []

    def extra_repr(self) -> str:
        rank = f"{self.tp_rank} of {self.tp_size}"
        return f"layer={self.layer}, rank={rank}, experts={self.num_experts}, backend={self.backend}"

    def _misfit(self, states: Tensor, ids: Tensor, weights: Tensor) -> str | None:
        if states.dim() != 2 or states.shape[1] != self.hidden_size:
            return f"hidden_states has shape {list(states.shape)}, expected [tokens, {self.hidden_size}]"
        if ids.dim() != 2 or len(ids) != len(states):
            return f"top_k_index has shape {list(ids.shape)}, expected [{len(states)}, top_k]"
        if weights.shape != ids.shape:
            return f"top_k_weights has shape {list(weights.shape)}, expected {list(ids.shape)} as top_k_index"
        for name, tensor, dtypes in (
            ("hidden_states", states, _FLOATS),
            ("top_k_index", ids, (torch.int32, torch.int64)),
            ("top_k_weights", weights, _FLOATS),
        ):
            if tensor.dtype not in dtypes:
                return f"{name} is {tensor.dtype}, expected {' or '.join(map(str, dtypes))}"
            if tensor.device != self.device:
                return f"{name} is on {tensor.device}, the experts on {self.device}"
        return None


def sum_of_slices(
    slices: Sequence[Backend], states: Tensor, ids: Tensor, weights: Tensor, out_dtype: torch.dtype
) -> Tensor:
    """They are added as an all-reduce would add them, if each had a rank of its own."""
    first, *others = slices
    out = first(states, ids, weights, out_dtype)
    for other in others:
        out += other(states, ids, weights, out_dtype)
    return out


def usable_device(name: torch.device | str | int) -> torch.device:
    try:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    except RuntimeError as error:
        raise InputError(f"{name!r} names no device. Use cpu, cuda or cuda:N.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SparkfleetError(
            f"torch {torch.__version__} finds no device {device}. "
            "Check the driver with nvidia-smi, and that this torch is a CUDA build."
        )
    return device
