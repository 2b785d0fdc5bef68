"""Whether a launch answers as the last one did."""

import math
import statistics
from collections.abc import Iterator, Sequence

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.state import Answer, Deployment, Launch, parallelism

_FAR = 100.0  # for a token that is no longer among the likeliest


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
            f"it answers differently from {old['release']} on the same model: a logprob moved by "
            f"{moved:.3g}{measure}, and sparkfleet_logprob_tolerance is {tolerance:g}. "
            "If that is meant, raise it for one run"
        )
    return f"Logprobs are within {moved:.2g} of those before{measure} (allowed: {tolerance:g})"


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
