"""What rounding to int8 costs. tests/gpu/test_int8.py holds the kernels to these same values."""

from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparkfleet_runtime.plugin.int8.packing import GROUP, fits, pack, widen
from tests.threads import one_thread

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Prose and code from Python's own manual.
TOPICS = ("assignment", "class", "exceptions", "formatstrings", "import", "naming", "try", "with")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_weight_stays_within_a_step_of_its_own_group(dtype):
    sizes = 10.0 ** torch.arange(-2, 2).repeat_interleave(GROUP)
    weight = (normal(200, 4 * GROUP) * sizes).to(dtype)
    found = widen(pack(weight)).float()
    errors = (found[:200] - weight.float()).abs().view(200, 4, GROUP)
    steps = weight.float().abs().view(200, 4, GROUP).amax(dim=2, keepdim=True) / 127
    # Half a step is the code's rounding, and in bf16 as much again is the product's.
    assert (errors <= steps * (1.01 if dtype == torch.bfloat16 else 0.6)).all()
    assert not found[200:].any()


def test_a_group_of_zeros_stays_zero():
    weight = normal(128, 2 * GROUP).bfloat16()
    weight[:, :GROUP] = 0
    assert not widen(pack(weight))[:, :GROUP].any()


def test_a_weight_takes_a_byte_and_its_share_of_a_scale():
    packed = pack(normal(256, 512).bfloat16())
    assert packed.codes.nbytes + packed.scales.nbytes == 256 * 512 * (1 + 2 / GROUP)


def logprobs(model, tokens):
    """A text at a time, as the logits of all take gigabytes."""
    for text in tokens:
        yield model(text[None], use_cache=False).logits[0].log_softmax(dim=-1)


@pytest.mark.slow
@one_thread()
@torch.no_grad()
def test_smollm2_moves_by_a_kl_of_at_most_0_003():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    # The weights are bf16, as stored. The arithmetic is float32, so that only their rounding is measured.
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    texts = [topics[name] for name in TOPICS]
    tokens = tokenizer(texts, truncation=True, max_length=256, return_tensors="pt").input_ids
    before = list(logprobs(model, tokens))

    linears = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    assert model.lm_head in linears
    for layer in linears:
        assert fits(layer.weight)
        rounded = widen(pack(layer.weight.bfloat16()))[: layer.out_features]
        # A new parameter, so that the embedding, which is tied to the head, stays as it is.
        layer.weight = torch.nn.Parameter(rounded.float())
    pairs = zip(before, logprobs(model, tokens), strict=True)

    divergence = torch.cat([(old.exp() * (old - new)).sum(dim=-1) for old, new in pairs]).mean()
    print(f"KL {divergence:.4f} nats a token, over {tokens.numel()} tokens")
    assert 0 < divergence <= 0.003
