"""What a backend is, and the arithmetic that the per-expert loops share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from ..packed import PackedExperts


class Backend(ABC):
    """Computes the routing-weighted sum of down(silu(min(gate, limit)) * clip(up, -limit, limit))."""

    name: ClassVar[str]
    capturable: ClassVar[bool] = False  # never waits for the device, so a CUDA graph can hold it

    def __init__(self, packed: PackedExperts, limit: float) -> None:
        """`limit` is positive, and infinite for no clamp."""
        self.packed = packed
        self.limit = limit

    @classmethod
    def obstacle(cls, device: torch.device) -> str | None:
        """Why this backend cannot run on `device`, if it cannot."""
        return None

    @abstractmethod
    def __call__(self, states: Tensor, ids: Tensor, weights: Tensor, out_dtype: torch.dtype) -> Tensor:
        """Float [tokens, hidden], integer and float [tokens, top_k] -> a new [tokens, hidden].

        The inputs are on the weights' device and not empty, but may have any strides. An id that
        names no expert adds nothing; a token may name an expert twice. Calls may come from several threads
        and streams at once, and states may lie beyond fp16's range.
        """


def swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    return torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def hit_experts(ids: Tensor, weights: Tensor, num_experts: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert in use, with its tokens [rows] and their weights [rows, 1]. Waits for the device."""
    ordered, slots = ids.flatten().sort(stable=True)
    experts, counts = (part.tolist() for part in torch.unique_consecutive(ordered, return_counts=True))
    tokens = (slots // ids.shape[1]).split_with_sizes(counts)
    shares = weights.flatten()[slots, None].split_with_sizes(counts)
    return (hit for hit in zip(experts, tokens, shares, strict=True) if 0 <= hit[0] < num_experts)
