"""The int8 kernels against float64, at the ranks' real shapes."""

from importlib import import_module

import pytest
import torch

from sparkfleet_runtime.experts.samples import relative_error
from sparkfleet_runtime.plugin.int8 import packing

pytestmark = pytest.mark.gpu

# (outputs, inputs): KDA's two, whose first needs padding; a gate's; a shared expert's; the head.
SHAPES = [(6416, 4096), (4096, 2048), (2048, 128), (4096, 512), (38720, 4096)]
# KDA's two on a pair and on one rank.
SHAPES += [(12576, 4096), (4096, 4096), (24896, 4096), (4096, 8192)]
TOLERANCE = 3e-3  # Rounding the output to bf16 costs 1.7e-3.


def int8(name):
    """Imported late, since collecting these tests must not need vLLM."""
    return import_module(f"sparkfleet_runtime.plugin.int8.{name}")


def normal(*shape, size=1.0):
    return (torch.randn(shape, device="cuda") * size).bfloat16()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_widening_kernel_gives_torchs_bits(shape):
    packed = packing.pack(normal(*shape))
    assert torch.equal(int8("kernels").widen(packed), packing.widen(packed))


@pytest.mark.parametrize("on_marlin", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_path_gives_the_product(shape, on_marlin):
    outputs, inputs = shape
    if on_marlin and not int8("marlin").runs(torch.device("cuda", 0), torch.bfloat16):
        pytest.skip("this vLLM has no Marlin for this GPU and driver")
    packed = packing.pack(normal(*shape))
    weight = packing.widen(packed)[:outputs].double()
    long_batch = int8("linear").LONG_BATCH
    for rows in (1, 3, 16, 17, 70, long_batch - 1, long_batch):
        # A slice of a wider tensor, as KDA's gates are.
        x = normal(rows, inputs + 16)[:, 16:]
        found = int8("linear").multiply(x, *packed, outputs, on_marlin)
        assert relative_error(found, x.double() @ weight.T) < TOLERANCE, rows


def test_marlin_is_passed_over_if_it_gives_nothing(monkeypatch):
    marlin = int8("marlin")
    monkeypatch.setattr(marlin, "multiply", lambda x, packed: torch.zeros_like(x))
    assert not marlin.runs.__wrapped__(torch.device("cuda", 0), torch.bfloat16)


@pytest.mark.parametrize("width", [256, 512, 1024, 2048])
@pytest.mark.parametrize("tokens", [1, 3, 8, 300])
def test_the_drafters_experts_give_the_routed_sum(tokens, width):
    experts, count, limit = int8("experts"), 24, 2.0
    gate_up = experts.pack_each(normal(count, 2 * width, 4096, size=1 / 32))
    down = experts.pack_each(normal(count, 4096, width))
    states = normal(tokens, 4096)
    weights, ids = torch.rand(tokens, count, device="cuda").topk(8)
    ids[1::3] = -1

    expected = torch.zeros_like(states, dtype=torch.float64)
    for expert in range(count):
        first, second = (
            packing.widen(packing.Packed(codes[expert], scales[expert])).double()
            for codes, scales in (gate_up, down)
        )
        gate, up = (states.double() @ first.T).chunk(2, dim=1)
        activations = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        expected += (weights * (ids == expert)).sum(dim=1, keepdim=True) * (activations @ second.T)
    found = experts.routed_sum(gate_up, down, limit, states, ids.int(), weights)
    assert relative_error(found, expected) < 2 * TOLERANCE
