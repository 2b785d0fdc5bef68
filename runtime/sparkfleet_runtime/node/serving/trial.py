"""A trial on rank 0, which alone judges it. It ends once, as proved or as failed.

Only a proof goes to the disk. A failure then needs no free space, and a power cut is one.

A controller may hold a trial before its start, to run checks in the memory that the old ranks have freed.
"""

import json
from typing import NotRequired, TypedDict, cast

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import copies, files, state
from sparkfleet_runtime.node.layout import RUN
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import decide, logprobs
from sparkfleet_runtime.node.serving.client import NoAnswer
from sparkfleet_runtime.node.serving.decide import Verdict
from sparkfleet_runtime.node.state import Deployment, Evidence, State, Terms

GATHER_SECONDS = 90  # for the watchdogs to stop their ranks and find each other
HOLD_SECONDS = 120  # that a hold outlasts its last renewal
THE_CHECKS = "the early checks"  # what rank 0 waits for once all ranks of a held trial have gathered
_PROOF_FORMAT = 1
_OPENED = RUN / "trial.json"
# The watchdog and a controller may both try to end a trial.
_LOCK = RUN / "trial.lock"


class _Opened(TypedDict):
    deadline: float  # by the monotonic clock, which does not jump
    verdict: Verdict
    held: NotRequired[bool]


def begin(machine: Machine, wanted: State, held: bool) -> None:
    """The workers must hold this state already, since rank 0 now announces its trial."""
    trial, terms = wanted["trial"], wanted["terms"]
    assert trial and terms
    verdict = Verdict(
        token=trial["token"], outcome="open", evidence=Evidence(answers=[]), reason="", culprits=[]
    )
    with machine.disk.locked(_LOCK):
        state.write(machine.layout, wanted, machine.disk)
        _open(machine, verdict, terms, held)


def hold(machine: Machine, token: str, terms: Terms, held: bool) -> bool:
    """Renews the hold, or lets the ranks start. Returns whether the trial is still open."""
    with machine.disk.locked(_LOCK):
        verdict = _look(machine, token)
        if not verdict or verdict["outcome"] != "open":
            return False
        _open(machine, verdict, terms, held)
        return True


def is_held(machine: Machine, token: str) -> bool:
    """It stays true if the trial ends in its hold, so that no rank starts before that is noticed."""
    opened = _opened(machine, token)
    return bool(opened and opened.get("held"))


def look(machine: Machine, token: str) -> Verdict | None:
    """None on every node but the trial's rank 0, and there too if it has rebooted without a proof."""
    with machine.disk.locked(_LOCK):
        return _look(machine, token)


def close(machine: Machine, failure: Verdict) -> None:
    """Fails the trial, unless it has ended already."""
    with machine.disk.locked(_LOCK):
        if _is_open(machine, failure["token"]):
            held = is_held(machine, failure["token"])
            verdict = failure | {"ended": machine.clock.time()}
            _save(machine, _Opened(deadline=0, verdict=verdict, held=held))


def judge(machine: Machine, trial: Deployment, terms: Terms, current: Deployment | None) -> None:
    """Questions the warm engine, and ends the trial by its answers."""
    try:
        if evidence := _evidence(machine, trial, terms, current):
            _prove(machine, trial["token"], evidence)
    except SparkfleetError as error:
        close(machine, decide.failed(trial["token"], str(error), [0]))
    except OSError as error:
        close(machine, decide.failed(trial["token"], f"rank 0 could not record the proof: {error}"))


def damage(machine: Machine) -> list[str]:
    return copies.read(machine.disk, machine.layout.proof, _PROOF_FORMAT).damage


def _evidence(
    machine: Machine, trial: Deployment, terms: Terms, current: Deployment | None
) -> Evidence | None:
    """None if the trial ends first. Silence is for the watchdog to judge, since the engine may be busy."""
    while (verdict := look(machine, trial["token"])) and verdict["outcome"] == "open":
        try:
            return _examine(machine, trial, terms, current)
        except NoAnswer:
            machine.clock.sleep(1)
    return None


def _examine(machine: Machine, trial: Deployment, terms: Terms, current: Deployment | None) -> Evidence:
    engine, timeout = machine.engine, terms["policy"]["start_timeout"]
    answers = engine.answers(machine.layout, trial, timeout)
    evidence = Evidence(answers=answers)
    # A wrong answer says more than a logprob, so it is looked for first.
    if "exam" in terms:
        evidence["findings"] = engine.sit(machine.layout, trial, terms["exam"], timeout)
    if current and terms["tolerance"] is not None:
        logprobs.compare(current, trial | {"answers": answers}, terms["tolerance"])
    evidence["noise"] = engine.noise(machine.layout, trial, answers, timeout)
    return evidence


def _prove(machine: Machine, token: str, evidence: Evidence) -> None:
    with machine.disk.locked(_LOCK):
        if _is_open(machine, token):
            proof = {"format": _PROOF_FORMAT, "token": token, "ended": machine.clock.time(), **evidence}
            copies.write(machine.disk, machine.layout.proof, proof)


def _is_open(machine: Machine, token: str) -> bool:
    verdict = _look(machine, token)
    return verdict is not None and verdict["outcome"] == "open"


def _look(machine: Machine, token: str) -> Verdict | None:
    proof = copies.read(machine.disk, machine.layout.proof, _PROOF_FORMAT).record
    if proof and proof["token"] == token:
        # Its writer may have been killed before the flush, and a proof that was told must not be lost.
        machine.disk.flush(machine.layout.proof.parent)
        evidence = cast(Evidence, {name: proof[name] for name in Evidence.__annotations__ if name in proof})
        proved = Verdict(token=token, outcome="proved", evidence=evidence, reason="", culprits=[])
        if "ended" in proof:
            proved["ended"] = proof["ended"]
        return proved
    if not (opened := _opened(machine, token)):
        return None
    verdict = opened["verdict"]
    if verdict["outcome"] != "open" or machine.clock.monotonic() <= opened["deadline"]:
        return verdict
    if opened.get("held"):
        return decide.failed(token, "the deploy went away during the early checks")
    return decide.failed(token, "it was not proved within twice sparkfleet_start_timeout")


def _opened(machine: Machine, token: str) -> _Opened | None:
    try:
        opened: _Opened = json.loads(machine.disk.read(_OPENED))
    except (FileNotFoundError, ValueError):
        return None
    return opened if opened["verdict"]["token"] == token else None


def _open(machine: Machine, verdict: Verdict, terms: Terms, held: bool) -> None:
    # One timeout is for the start, and one for the proof.
    seconds = HOLD_SECONDS if held else GATHER_SECONDS + 2 * terms["policy"]["start_timeout"]
    _save(machine, _Opened(deadline=machine.clock.monotonic() + seconds, verdict=verdict, held=held))


def _save(machine: Machine, opened: _Opened) -> None:
    files.write(_OPENED, json.dumps(opened), disk=machine.disk)
