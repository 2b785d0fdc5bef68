"""The replacements. Each hands its kernel only what that is safe for, and the rest to the original.

The kernels read raw pointers, write in place and have no gradient. FlagGems' own warm-up hides its errors,
so each kernel is launched once here, before anything is replaced.
"""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from .flaggems import Unavailable

Function = Callable[..., Any]

launches: Counter[str] = Counter()  # by fusion


def rope(original: Function, kernel: Function) -> Function:
    kernel(_ones(2, 128), _ones(2, 128), _ones(64), _ones(64), 2, 2, 128)

    @wraps(original)
    def fused(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not (_plain(q, k, cos, sin) and _one_token(q, k, cos, sin)):
            return original(q, k, cos, sin, *args, **kwargs)
        q, k = _copy(q), _copy(k)
        kernel(q, k, cos.contiguous(), sin.contiguous(), q.shape[1], k.shape[1], q.shape[3])
        launches["rope"] += 1
        return q, k

    return fused


def rmsnorm(original: Function, kernel: Function) -> Function:
    kernel(_ones(1, 128), _ones(128), 1e-6)

    @wraps(original)
    def fused(self: Any, hidden_states: Tensor) -> Any:
        if not _normable(hidden_states, self.weight):
            return original(self, hidden_states)
        launches["rmsnorm"] += 1
        return kernel(hidden_states, self.weight, self.variance_epsilon)

    return fused


def add_rmsnorm(original: Function, kernel: Function) -> Function:
    """A decoder layer's `forward`, with the addition after attention fused into the norm that follows."""
    defaults = _attention_arguments(original)
    kernel(_ones(1, 128), _ones(1, 128), (128,), _ones(128), 1e-6)

    @wraps(original)
    def fused(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        norm = self.post_attention_layernorm
        decoding = _plain(hidden_states) and hidden_states.dim() == 3 and hidden_states.shape[1] == 1
        if not (decoding and _skippable(norm, self.input_layernorm) and len(args) <= len(defaults)):
            return original(self, hidden_states, *args, **kwargs)
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        attended, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **arguments)
        if _normable(attended, norm.weight) and attended.shape == hidden_states.shape:
            # The caller holds the one, and a hook may hold the other.
            pair = _copy(attended), _copy(hidden_states)
            normed, residual = kernel(*pair, norm.weight.shape, norm.weight, norm.variance_epsilon)
            launches["add_rmsnorm"] += 1
        else:
            residual = hidden_states + attended
            normed = norm(residual)
        return residual + self.mlp(normed)

    return fused


GUARDS = {"rope": rope, "rmsnorm": rmsnorm, "add_rmsnorm": add_rmsnorm}


def _plain(*tensors: Tensor) -> bool:
    """BF16 values in the CPU's memory, which nothing is tracing and no gradient is wanted of."""
    if torch.compiler.is_compiling() or torch._C._get_tracing_state():
        return False
    training = torch.is_grad_enabled()
    return all(
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype == torch.bfloat16
        and tensor.numel() > 0
        and not (training and tensor.requires_grad)
        for tensor in tensors
    )


def _one_token(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """q and k are [1, heads, 1, width]; cos and sin are [1, 1, width]."""
    width = q.shape[-1]
    shapes = (q.shape[:1] + q.shape[2:], k.shape[:1] + k.shape[2:], cos.shape, sin.shape)
    return width % 2 == 0 and all(shape == (1, 1, width) for shape in shapes)


def _normable(values: Tensor, weight: Tensor) -> bool:
    return _plain(values, weight) and values.shape[-1:] == weight.shape and weight.is_contiguous()


def _skippable(norm: nn.Module, sibling: nn.Module) -> bool:
    """Whether the norm is transformers' own, and nobody waits for it to be called."""
    own = type(norm) is type(sibling) and type(norm).__module__.startswith("transformers.")
    return own and not (norm._forward_hooks or norm._forward_pre_hooks or "forward" in vars(norm))


def _attention_arguments(forward: Function) -> dict[str, Any]:
    """What a layer passes on to its attention, in order and with the defaults."""
    signature = inspect.signature(forward)
    if signature.return_annotation is not Tensor or "position_embeddings" not in signature.parameters:
        raise Unavailable("this transformers has another decoder layer. Use the fusions stack's version")
    passed_on = list(signature.parameters.values())[2:]
    return {p.name: p.default for p in passed_on if p.kind is p.POSITIONAL_OR_KEYWORD}


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.bfloat16, device="cpu")
