"""Whether a launch answers as the last one did."""

import math
import statistics
from collections.abc import Iterator, Sequence

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.state import Answer, Deployment, Launch, parallelism

_FAR = 100.0  # for a token that is no longer among the likeliest
# The noise is the largest of some 80 moves, and a sound release may well exceed it once.
_TIMES_THE_NOISE = 3
# A launch may show no noise, and a large logit in bfloat16 still moves in steps of 0.125.
_LEAST = 0.25
_LEAST_FOR_ANOTHER_LAUNCH = 0.5


def tolerance_for(old: Launch, new: Launch, noise: float | None) -> float:
    """From the old launch's own noise. That says nothing of other flags, such as a cache in 8 bits."""
    if noise is None:
        return _LEAST_FOR_ANOTHER_LAUNCH
    is_alike = _rounding(old) == _rounding(new) and old["args"] == new["args"]
    return max(_TIMES_THE_NOISE * noise, _LEAST if is_alike else _LEAST_FOR_ANOTHER_LAUNCH)


def compare(old: Deployment, new: Deployment, tolerance: float) -> str:
    """Says how close the two are, and raises if that is not close enough."""
    if _rounding(old) == _rounding(new):
        moved = distance(old["answers"], new["answers"])
        measure = ""
    else:
        moved = typical_distance(old["answers"], new["answers"])
        measure = " on average"
    if moved > tolerance:
        raise SparkfleetError(
            f"it answers differently from the launch before, on the same model: a logprob moved by "
            f"{moved:.3g}{measure}, and {tolerance:.3g} is allowed. "
            "If that is meant, raise sparkfleet_logprob_tolerance for one run"
        )
    return f"Logprobs are within {moved:.2g} of those before{measure} (allowed: {tolerance:.3g})"


def _rounding(launch: Launch) -> tuple[list[str], int]:
    """What changes the last bits by design. Ranks round their parts before they sum them."""
    return launch.get("speedups", []), parallelism(launch).tensor


def distance(old: Sequence[Answer], new: Sequence[Answer]) -> float:
    """How far the logprob of the old greedy choice has moved, at worst, over the steps that both share."""
    return max((move for moves in _logprob_shifts(old, new) for move in moves), default=0.0)


def typical_distance(old: Sequence[Answer], new: Sequence[Answer]) -> float:
    """The mean move in the middle prompt, for launches that round differently by design.

    Rounding sends a token to another expert now and then, which moves that one logprob far. A fault moves
    those of every prompt.
    """
    means = [statistics.fmean(moves) for moves in _logprob_shifts(old, new) if moves]
    return statistics.median_high(means) if means else 0.0


def _logprob_shifts(old: Sequence[Answer], new: Sequence[Answer]) -> Iterator[list[float]]:
    """Yields, for each prompt, how far the log probability of the old choice moved at each step."""
    for old_steps, new_steps in zip(old, new, strict=False):
        moves = []
        for before, after in zip(old_steps, new_steps, strict=False):
            choice = max(before, key=before.__getitem__)
            moved = abs(before[choice] - after[choice]) if choice in after else _FAR
            moves.append(moved if math.isfinite(moved) else _FAR)
            if max(after, key=after.__getitem__) != choice:
                break  # after a near tie the two continue different texts
        yield moves
