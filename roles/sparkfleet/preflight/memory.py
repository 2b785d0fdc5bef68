"""Whether a rank fits in a node's memory, which on a Spark the GPU shares."""

from collections.abc import Iterator, Sequence

from sparkfleet.models.memory import ACTIVATIONS, CACHE, GIB, SHARE
from sparkfleet.site.engine_flags import last_fraction, last_size
from sparkfleet_runtime.node.system.gpu import Usage
from sparkfleet_runtime.wording import amount

_VLLM_FRACTION = 0.92  # its default
_LEAST_CACHE = GIB


def shortfalls(usage: Usage, weights: int, args: Sequence[str], device: str) -> Iterator[str]:
    pinned = last_size(args, CACHE)
    needed = weights + (pinned or 0)
    allowed = asked = 0
    if device == "cuda":
        needed += ACTIVATIONS + (0 if pinned else _LEAST_CACHE)
        fraction = last_fraction(args, SHARE) or _VLLM_FRACTION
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
