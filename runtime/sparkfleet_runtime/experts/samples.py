"""Random layers and routings, for the node's check, tests and benchmarks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .packed import DOWN, PROJECTIONS, PackedExperts, Triple


def random_experts(
    hidden: int, width: int, k: Sequence[int | Triple], device: torch.device | str = "cpu", seed: int = 0
) -> PackedExperts:
    """Any bits are a valid trellis. Scales let a limit of 10 bite now and then on unit-normal states."""
    triples = [(bits, bits, bits) if isinstance(bits, int) else bits for bits in k]
    packed = PackedExperts.empty(hidden, width, triples, device)
    generator = torch.Generator(device).manual_seed(seed)
    packed.trellis.random_(-(1 << 15), 1 << 15, generator=generator)
    sizes = torch.randn(packed.scales.shape, generator=generator, device=device).mul_(0.25).exp_()
    signs = torch.randint(2, packed.scales.shape, generator=generator, device=device) * 2 - 1
    packed.scales.copy_(sizes * signs)
    for projection in PROJECTIONS:
        packed.suh(projection).mul_(0.11 * width**-0.5 if projection == DOWN else 2.56 * hidden**-0.5)
    return packed


def random_inputs(
    packed: PackedExperts, tokens: int, top_k: int = 8, skew: float = 0.0, seed: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """fp16 states, int64 ids and fp32 weights.

    Each token takes the top k of unit-normal scores. `skew` is the standard deviation of a bias by
    expert that all tokens share: 0 routes uniformly, 100 sends nearly every token to the same experts.
    """
    generator = torch.Generator(packed.device).manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=packed.device)

    scores = normal(tokens, packed.num_experts)
    ids = (scores + skew * normal(packed.num_experts)).topk(top_k).indices
    return normal(tokens, packed.hidden).half(), ids, scores.gather(1, ids).softmax(dim=1)


def staircase_inputs(packed: PackedExperts, tokens: int, top_k: int = 8) -> tuple[Tensor, Tensor, Tensor]:
    """As `random_inputs`, but three experts get 3 rows, three 11, and so on to 131, while the slots last.

    Kernels have a loop for each K and number of rows. With K in a cycle of three, this reaches them all.
    """
    states, ids, weights = random_inputs(packed, tokens, top_k)
    named = [expert for expert in range(3 * 17) for _ in range(expert // 3 * 8 + 3)][: ids.numel()]
    ids.fill_(-1).view(-1)[: len(named)] = torch.tensor(named)
    return states, ids, weights


def relative_error(found: Tensor, expected: Tensor) -> float:
    """In the L2 norm; NaN if `found` holds one."""
    return float((found.double() - expected.double()).norm() / expected.double().norm())
