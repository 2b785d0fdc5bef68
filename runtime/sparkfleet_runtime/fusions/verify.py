"""Whether the fusions run on this host, whether they are right, and what they gain."""

import copy
import statistics
from dataclasses import dataclass, field
from typing import Any, Literal

from . import disable, flaggems, switch
from .flaggems import Absent, Unavailable, explained

# Both decodes round to BF16, at different points. So each is measured against FP32, and the fused one may be
# this many times as far from it as the plain one, plus one rounding.
_SLACK, _ROUNDING = 3, 2**-8
_ROUNDS = 7


@dataclass
class Report:
    state: Literal["absent", "installed", "active", "verified"]
    reason: str
    speed_ratio: float | None = None  # above 1, the fusions are faster
    launches: dict[str, int] = field(default_factory=dict)  # of each kernel
    logits_error: dict[str, float] = field(default_factory=dict)  # relative to FP32: plain and fused


def verify(model_name: str | None = None) -> Report:
    disable()
    try:
        flaggems.load()
        with explained("torch and transformers cannot be used"):
            from . import decode
        return _compare(decode.pretrained(model_name) if model_name else decode.tiny())
    except Unavailable as reason:
        return Report("absent" if isinstance(reason, Absent) else "installed", f"{reason}.")
    finally:
        disable()


def _compare(model: Any) -> Report:
    from . import decode, guards

    with explained("the model does not run, even without the fusions"):
        plain, exact = decode.results(model), decode.results(copy.deepcopy(model).float())
    _turn_on(model)
    guards.launches.clear()
    with explained("the model does not run with the fusions"):
        fused = decode.results(model)
    launches = {fusion: guards.launches[fusion] for fusion in switch.FUSIONS}
    if idle := [fusion for fusion, count in launches.items() if not count]:
        return Report("active", f"the decode never reached {', '.join(idle)}.", launches=launches)
    errors = {name: (_error(plain[name], exact[name]), _error(fused[name], exact[name])) for name in exact}
    for name, (usual, found) in errors.items():
        if not found <= _SLACK * usual + _ROUNDING:  # NaN fails too
            reason = f"wrong results: {name} is {found:.1%} off FP32, and {usual:.1%} without the fusions."
            return Report("active", reason, launches=launches)
    usual, found = errors[f"logits of step {decode.STEPS}"]
    logits = {"plain": round(usual, 5), "fused": round(found, 5)}
    ratio = None if flaggems.interpreted() else _speed_ratio(model)
    return Report("verified", f"logits and hidden states match{_speed(ratio)}.", ratio, launches, logits)


def _turn_on(model: Any) -> None:
    for fusion, outcome in switch.turn_on(model.config.model_type).items():
        if outcome != switch.APPLIED:
            raise Unavailable(f"{fusion} is {outcome}")


def _speed_ratio(model: Any) -> float:
    """In turns, so that other work on the host slows both alike."""
    from . import decode

    ratios = []
    for _ in range(_ROUNDS):
        switch.turn_off()
        plain = decode.token_seconds(model)
        _turn_on(model)
        ratios.append(plain / decode.token_seconds(model))
    return round(statistics.median(ratios), 3)


def _speed(ratio: float | None) -> str:
    if ratio is None:
        return " under Triton's interpreter, which says nothing of speed"
    return f", {'but slower: ' if ratio < 1 else 'at '}{ratio:.2f} times the plain decode's speed"


def _error(found: Any, exact: Any) -> float:
    return float((found - exact).norm() / exact.norm().clamp_min(1e-30))
