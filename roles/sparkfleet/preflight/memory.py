"""Whether a rank fits in a node's memory, which on a Spark the GPU shares."""

import re
from collections.abc import Iterator, Sequence

from sparkfleet.site.engine_flags import last_value
from sparkfleet_runtime.node.system.gpu import Usage
from sparkfleet_runtime.wording import amount

GIB = 1 << 30
_VLLM_FRACTION = 0.92  # its default
_LEAST_CACHE, _ACTIVATIONS = GIB, 4 * GIB


def shortfalls(usage: Usage, weights: int, args: Sequence[str], device: str) -> Iterator[str]:
    pinned = _size(last_value(args, "--kv-cache-memory-bytes") or "")
    needed = weights + (pinned or 0)
    allowed = asked = 0
    if device == "cuda":
        needed += _ACTIVATIONS + (0 if pinned else _LEAST_CACHE)
        fraction = _fraction(last_value(args, "--gpu-memory-utilization") or "")
        asked = int(fraction * usage["total"])  # vLLM does not start with less free
        allowed = 0 if pinned else asked
    needs = f"a rank needs {amount(needed)} for weights, cache and activations"
    if needed > usage["total"]:
        yield f"{needs}, and the host has {amount(usage['total'])}. Choose a smaller artifact or cache."
    elif allowed and needed > allowed:
        remedy = "Choose a smaller artifact, or raise it with care in sparkfleet_engine_args."
        yield f"{needs}, and --gpu-memory-utilization {fraction:g} allows {amount(allowed)}. {remedy}"
    elif usage["ours"] is not None and (free := usage["available"] + usage["ours"]) < max(needed, asked):
        least = amount(max(needed, asked))
        found = f"{amount(free)} of memory is free or ours, and a rank starts only with {least}"
        yield f"{found}. Stop what holds the rest; if nothing does, reboot."


def _size(text: str) -> int | None:
    """As vLLM reads it: 1k is 1000 and 1K is 1024. What it would refuse is left to it."""
    digits = text.strip().replace("_", "")
    if not (found := re.fullmatch(r"\+?(\d{1,15}(?:\.\d+)?)([kmgt]?)", digits, re.IGNORECASE)):
        return None
    power = " kmgt".index(found[2].lower() or " ")
    return int(float(found[1]) * (1024 if found[2].isupper() else 1000) ** power)


def _fraction(text: str) -> float:
    try:
        fraction = float(text)
    except ValueError:
        return _VLLM_FRACTION
    return fraction if 0 < fraction <= 1 else _VLLM_FRACTION
