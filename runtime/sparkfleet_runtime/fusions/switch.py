"""Replacing functions in transformers' model code, and putting them back."""

import importlib
from collections.abc import Callable
from typing import Any

from . import flaggems
from .flaggems import Unavailable, explained

ARCHITECTURES = {"llama": "Llama", "qwen3": "Qwen3"}  # with the prefix of their classes
FUSIONS = ("rope", "rmsnorm", "add_rmsnorm")
APPLIED, ALREADY_ON = "applied", "already on"

_originals: dict[tuple[object, str], Callable[..., Any]] = {}  # by owner and attribute


def model_code(architecture: str) -> str:
    return f"transformers.models.{architecture}.modeling_{architecture}"


def turn_on(architecture: str) -> dict[str, str]:
    outcomes = {}
    for fusion in FUSIONS:
        try:
            outcomes[fusion] = _replace(architecture, fusion)
        except Unavailable as reason:
            outcomes[fusion] = f"unavailable: {reason}"
    return outcomes


def turn_off() -> None:
    while _originals:
        (owner, attribute), original = _originals.popitem()
        setattr(owner, attribute, original)


def _replace(architecture: str, fusion: str) -> str:
    kernels = flaggems.load()
    with explained(f"transformers' {architecture} code cannot be used"):
        from . import guards

        module, prefix = importlib.import_module(model_code(architecture)), ARCHITECTURES[architecture]
        if fusion == "rope":
            owner, attribute = module, "apply_rotary_pos_emb"
        else:
            owner = getattr(module, prefix + ("RMSNorm" if fusion == "rmsnorm" else "DecoderLayer"))
            attribute = "forward"
        original = getattr(owner, attribute)
    if (owner, attribute) in _originals:
        return ALREADY_ON
    with explained("FlagGems' kernel does not run"):
        replacement = guards.GUARDS[fusion](original, kernels[fusion])
    _originals[owner, attribute] = original
    setattr(owner, attribute, replacement)
    return APPLIED
