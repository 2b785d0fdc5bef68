"""Whether a rank fits in a node's memory, which on a Spark the GPU shares."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sparkfleet.cluster.sizing import Sizing
from sparkfleet.models.memory import ACTIVATIONS, CACHE, CONTEXT, GIB, SHARE, Budget, ContextDoesNotFit
from sparkfleet.site.engine_flags import last_fraction, last_size
from sparkfleet_runtime.node.system.gpu import Usage
from sparkfleet_runtime.wording import amount

_VLLM_FRACTION = 0.92  # its default
_LEAST_CACHE = GIB
# vLLM's own processes have taken some of the memory by the time that it looks at what is free.
_HEADROOM = 8 * GIB
_LARGEST_SHARE = 0.9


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
        yield f"{needs}, and the host has {amount(usage['total'])}."
    elif allowed and needed > allowed:
        yield f"{needs}, and {SHARE} {fraction:g} allows {amount(allowed)}."
    elif (free := _free(usage)) < max(needed, asked):
        least = amount(max(needed, asked))
        yield f"{amount(free)} of memory is free or ours, and a rank starts only with {least}."


def remedy(usages: Sequence[Usage], sizing: Sizing, device: str) -> str:
    """One for the whole cluster, since its ranks share their flags."""
    is_held = any(usage["total"] - _free(usage) > _HEADROOM for usage in usages)
    start = "Stop what holds the rest, or else" if is_held else "To fit,"
    fitting = _fitting_flags(usages, sizing) if device == "cuda" else None
    if not fitting:
        return f"{start} choose a smaller artifact or cache, or more hosts."
    flags, budget = fitting
    leaves = f"a cache of {amount(budget.cache)}"
    if budget.context:
        leaves += f" and a context of {budget.context:,} tokens"
    return f"{start} put `{' '.join(flags)}` in sparkfleet_engine_args, which leaves {leaves}."


def _free(usage: Usage) -> int:
    """If the driver does not say what our ranks hold, nothing can be said against the host."""
    if usage["ours"] is None:
        return usage["total"]
    return usage["available"] + usage["ours"]


def _fitting_flags(usages: Sequence[Usage], sizing: Sizing) -> tuple[list[str], Budget] | None:
    """Sizes the launch again with each candidate, so that the next plan does not refuse the remedy."""
    room = min((_free(usage) - _HEADROOM) / usage["total"] for usage in usages)
    share = min(math.floor(100 * room) / 100, _LARGEST_SHARE)
    if share <= 0:
        return None

    # Without a cache, the share alone leaves its size to the sizing, unless the lab has fixed it.
    largest = (int(share * min(usage["total"] for usage in usages)) - sizing.weights - ACTIVATIONS) // GIB
    for cache in ([], [CACHE, f"{max(largest, 1)}G"]):
        flags = [SHARE, f"{share:g}", *cache]
        shortage = _with(sizing, flags).fit
        if isinstance(shortage, ContextDoesNotFit) and shortage.longest:
            flags += [CONTEXT, str(shortage.longest)]
        trial = _with(sizing, flags)
        if isinstance(trial.fit, Budget) and _fits(usages, trial):
            return flags, trial.fit
    return None


def _with(sizing: Sizing, flags: list[str]) -> Sizing:
    return replace(sizing, inventory_args=[*sizing.inventory_args, *flags])


def _fits(usages: Sequence[Usage], sizing: Sizing) -> bool:
    args = [*sizing.defaults(), *sizing.own_args]
    needed = sizing.weights + (last_size(args, CACHE) or _LEAST_CACHE) + ACTIVATIONS
    for usage in usages:
        # Half, since sizes are rounded to a host's nominal memory.
        if needed + _HEADROOM // 2 > _free(usage) or any(shortfalls(usage, sizing.weights, args, "cuda")):
            return False
    return True
