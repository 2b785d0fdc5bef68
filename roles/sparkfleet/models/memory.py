"""How much of a GPU host's memory a launch takes, and for how long a context.

Nothing here depends on what is free just now, and all results move in steps: a new value restarts a cluster.
"""

import math
from dataclasses import dataclass

from sparkfleet.models.footprint import RequestCache
from sparkfleet_runtime.wording import amount

GIB = 1 << 30
SHARE, CACHE, CONTEXT = "--gpu-memory-utilization", "--kv-cache-memory-bytes", "--max-model-len"
ACTIVATIONS = 4 * GIB

# For a model that is not known, or not known to fit.
USUAL_SHARE, USUAL_CACHE = 0.75, 16 * GIB
USUAL_ARGUMENTS = {"cuda": (SHARE, f"{USUAL_SHARE}", CACHE, f"{USUAL_CACHE // GIB}G"), "cpu": ()}
# A sparse indexer asks for wider logits with each chunk of a prompt, up to this size, and torch keeps every
# narrower block. On a Spark nothing makes it give them back. Models without an indexer do not read this.
VARIABLES: dict[str, dict[str, str]] = {"cuda": {"VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": "64"}, "cpu": {}}

# What weights and cache may take of a host. A Spark that runs out may need a power cycle, and its owners
# report some 20 GiB for activations, vLLM's processes and the system.
_USUAL_PART = 4 / 5
_LARGEST_PART = 13 / 15
# Up to here the checks of the next release have room beside the model.
_PART_BESIDE_CHECKS = 17 / 30
_LARGEST_SHARE = 0.9
# When vLLM sizes the cache, it counts its own processes against the share.
_PROCESSES = 8 * GIB

_CACHES = [size * GIB for size in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)]
_SMALL_CACHE = 2 * GIB
_LEAST_WANTED = 4 * GIB
_SHORTEST_CONTEXT = 4096


class DoesNotFit(Exception):
    """Says what is short."""


class ContextDoesNotFit(DoesNotFit):
    def __init__(self, context: int, needed: int, available: int, longest: int | None) -> None:
        needs = f"a context of {context:,} tokens needs {amount(needed)} of cache on a rank"
        super().__init__(f"{needs}, and it can have {amount(available)}")
        self.longest = longest  # that would fit


@dataclass(frozen=True)
class Demand:
    """What one rank is to hold, and what the lab's flags fix."""

    weights: int
    request: RequestCache | None
    context: int | None  # None if the model's config does not tell
    sequences: int
    context_is_given: bool = False
    share: float | None = None
    cache: int | None = None  # 0 has vLLM fill the share


@dataclass(frozen=True)
class Budget:
    share: float
    cache: int  # an estimate, if vLLM fills the share
    context: int | None


def nominal(total: int) -> int:
    """Sparks report from 119 to 124 GiB, by kernel and firmware. All of them count as 120."""
    step = 8 * GIB
    return (total + 2 * GIB) // step * step


def leaves_a_cache(weights: int, total: int) -> bool:
    return weights + _SMALL_CACHE <= nominal(total) * _USUAL_PART


def budget(demand: Demand, total: int) -> Budget:
    """Fills in what the lab leaves open, on hosts of `total` bytes. Raises `DoesNotFit`."""
    if demand.cache:
        cache = _given_cache(demand, demand.cache, total)
    elif demand.cache == 0 and demand.share:
        cache = _filling_cache(demand, demand.share, total)
    else:
        cache = _chosen_cache(demand, nominal(total))
    return Budget(demand.share or _share(demand, cache, total), cache, _context(demand, cache))


def _given_cache(demand: Demand, cache: int, total: int) -> int:
    needed = demand.weights + cache + ACTIVATIONS
    if needed > total:
        needs = f"a rank needs {amount(needed)} for weights, cache and activations"
        raise DoesNotFit(f"{needs}, and the host has {amount(total)}")
    return cache


def _filling_cache(demand: Demand, share: float, total: int) -> int:
    needed = demand.weights + _CACHES[0] + ACTIVATIONS
    if needed > share * total:
        raise _beyond_the_share(needed, share, total)
    return max(_CACHES[0], int(share * nominal(total)) - demand.weights - ACTIVATIONS)


def _chosen_cache(demand: Demand, total: int) -> int:
    most = int(total * _LARGEST_PART) - demand.weights
    if most < _CACHES[0]:
        allowed = f"{amount(total * _LARGEST_PART)} of a host's {amount(total)}"
        needs = f"a rank needs {amount(demand.weights)} for its weights alone"
        raise DoesNotFit(f"{needs}, and weights and cache may take {allowed}")
    if demand.share:
        most = min(most, int(demand.share * total) - demand.weights - ACTIVATIONS)
        if most < _CACHES[0]:
            raise _beyond_the_share(demand.weights + _CACHES[0] + ACTIVATIONS, demand.share, total)

    cache = min(_preferred_cache(demand, total), _rounded_down(most))
    if not (demand.context_is_given and demand.context and demand.request):
        return cache

    needed = demand.request.enough(demand.context)
    most = most // GIB * GIB
    if needed > most:
        raise ContextDoesNotFit(demand.context, needed, most, _longest(demand.request, demand.context, most))
    return max(cache, math.ceil(needed / GIB) * GIB)


def _preferred_cache(demand: Demand, total: int) -> int:
    beside_checks = int(total * _PART_BESIDE_CHECKS) - demand.weights
    usual = int(total * _USUAL_PART) - demand.weights
    room = max(min(usual, USUAL_CACHE), beside_checks, _SMALL_CACHE)
    # Short contexts gain from the prefix cache too, so they keep the usual size where it costs nothing.
    least = max(min(beside_checks, USUAL_CACHE), _LEAST_WANTED)
    return _rounded_down(min(max(_wanted(demand), least), room))


def _rounded_down(size: int) -> int:
    return max(step for step in _CACHES if step <= size)


def _wanted(demand: Demand) -> int:
    """The cache in which every sequence has a full context."""
    if not (demand.request and demand.context):
        return USUAL_CACHE
    wanted = demand.sequences * demand.request.least(demand.context)
    return next((cache for cache in _CACHES if cache >= wanted), _CACHES[-1])


def _share(demand: Demand, cache: int, total: int) -> float:
    """vLLM starts only if this share is free, so it covers all that a rank will take."""
    needed = demand.weights + cache + ACTIVATIONS
    if demand.cache == 0:
        needed += _PROCESSES
    twentieths = math.ceil(20 * needed / max(nominal(total), 1))
    return min(max(USUAL_SHARE, twentieths / 20), _LARGEST_SHARE)


def _context(demand: Demand, cache: int) -> int | None:
    request, context = demand.request, demand.context
    if not (request and context):
        return context
    if not demand.context_is_given:
        return _longest(request, context, cache) or min(context, _SHORTEST_CONTEXT)
    if request.least(context) > cache:
        raise ContextDoesNotFit(context, request.least(context), cache, _longest(request, context, cache))
    return context


def _longest(request: RequestCache, context: int, cache: int) -> int | None:
    """Returns the context if it fits, and else the largest power of two that does."""
    while request.enough(context) > cache:
        if context <= _SHORTEST_CONTEXT:
            return None
        context = 1 << ((context - 1).bit_length() - 1)
    return context


def _beyond_the_share(needed: int, share: float, total: int) -> DoesNotFit:
    needs = f"a rank needs {amount(needed)} for weights, cache and activations"
    return DoesNotFit(f"{needs}, and your {SHARE} {share:g} allows {amount(share * total)}")
