"""A short decode of a Llama or Qwen3 model: its results, and how long a token takes."""

import statistics
import time
from typing import Any

import torch
import transformers
from torch import Tensor

from ..errors import InputError
from .switch import ARCHITECTURES

PROMPT, STEPS = 5, 2  # tokens


def tiny(architecture: str = "llama") -> Any:
    """Random weights, large enough that attention depends on positions. No width is a multiple of a tile."""
    sizes = {"hidden_size": 192, "intermediate_size": 384, "head_dim": 48, "vocab_size": 256}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(architecture, initializer_range=0.1, **sizes, **counts)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)  # they start as ones, which would hide their misuse
    return model.eval()


def pretrained(name: str) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in ARCHITECTURES:
            raise ValueError(f"it is a {config.model_type} model")
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(name, dtype=torch.bfloat16, trust_remote_code=False)
    except Exception as error:  # each of the libraries underneath has its own
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"Cannot use {name}: {cause}. Name a Llama or Qwen3 folder or repository.") from None


@torch.no_grad()
def results(model: Any) -> dict[str, Tensor]:
    """By name, all that a caller holds after each step: what it passed in, too."""
    tokens, found = _tokens(model, PROMPT + STEPS), {}
    cache = model(tokens[:, :PROMPT], use_cache=True).past_key_values
    for step in range(STEPS):
        given = model.get_input_embeddings()(tokens[:, PROMPT + step, None])
        output = model(inputs_embeds=given, past_key_values=cache, output_hidden_states=True)
        states = {f"hidden state {number}": state for number, state in enumerate(output.hidden_states)}
        for name, tensor in {"inputs_embeds": given, **states, "logits": output.logits}.items():
            found[f"{name} of step {step + 1}"] = tensor.float()
    return found


@torch.no_grad()
def token_seconds(model: Any, steps: int = 16) -> float:
    tokens, times = _tokens(model, PROMPT + steps), []
    cache = model(tokens[:, :PROMPT], use_cache=True).past_key_values
    for token in torch.split(tokens[:, PROMPT:], 1, dim=1):
        start = time.perf_counter()
        model(token, past_key_values=cache)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _tokens(model: Any, count: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (1, count), generator=torch.Generator().manual_seed(0))
