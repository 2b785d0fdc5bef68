"""A trial on rank 0, which alone judges it. It ends once, as proved or as failed.

Only a proof goes to the disk. A failure then needs no free space, and a power cut is one.
"""

import json
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import copies, files, state
from sparkfleet_runtime.node.layout import RUN
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import decide, logprobs
from sparkfleet_runtime.node.serving.client import NoAnswer
from sparkfleet_runtime.node.serving.decide import Verdict
from sparkfleet_runtime.node.state import Answer, Deployment, State, Terms

GATHER_SECONDS = 90  # for the watchdogs to stop their ranks and find each other
_PROOF_FORMAT = 1
_OPENED = RUN / "trial.json"
# The watchdog and a controller may both try to end a trial.
_LOCK = RUN / "trial.lock"


class _Opened(TypedDict):
    deadline: float  # by the monotonic clock, which does not jump
    verdict: Verdict


def begin(machine: Machine, wanted: State) -> None:
    """The workers must hold this state already, since rank 0 now announces its trial."""
    trial, terms = wanted["trial"], wanted["terms"]
    assert trial and terms
    verdict = Verdict(token=trial["token"], outcome="open", answers=[], reason="", culprits=[])
    # One timeout is for the start, and one for the fixed prompts.
    seconds = GATHER_SECONDS + 2 * terms["policy"]["start_timeout"]
    with machine.disk.locked(_LOCK):
        state.write(machine.layout, wanted, machine.disk)
        _save(machine, _Opened(deadline=machine.clock.monotonic() + seconds, verdict=verdict))


def look(machine: Machine, token: str) -> Verdict | None:
    """None on every node but the trial's rank 0, and there too if it has rebooted without a proof."""
    with machine.disk.locked(_LOCK):
        return _look(machine, token)


def close(machine: Machine, failure: Verdict) -> None:
    """Fails the trial, unless it has ended already."""
    with machine.disk.locked(_LOCK):
        if _is_open(machine, failure["token"]):
            _save(machine, _Opened(deadline=0, verdict=failure))


def judge(machine: Machine, trial: Deployment, terms: Terms, current: Deployment | None) -> None:
    """Asks the warm engine the fixed prompts, and ends the trial by its answers."""
    try:
        answers = _answers(machine, trial, terms)
        if answers is None:
            return
        if current and terms["tolerance"] is not None:
            logprobs.compare(current, trial | {"answers": answers}, terms["tolerance"])
        _prove(machine, trial["token"], answers)
    except SparkfleetError as error:
        close(machine, decide.failed(trial["token"], str(error), [0]))
    except OSError as error:
        close(machine, decide.failed(trial["token"], f"rank 0 could not record the proof: {error}"))


def damage(machine: Machine) -> list[str]:
    return copies.read(machine.disk, machine.layout.proof, _PROOF_FORMAT).damage


def _answers(machine: Machine, trial: Deployment, terms: Terms) -> list[Answer] | None:
    """None if the trial ends first. Silence is for the watchdog to judge, since the engine may be busy."""
    while (verdict := look(machine, trial["token"])) and verdict["outcome"] == "open":
        try:
            return machine.engine.answers(machine.layout, trial, terms["policy"]["start_timeout"])
        except NoAnswer:
            machine.clock.sleep(1)
    return None


def _prove(machine: Machine, token: str, answers: list[Answer]) -> None:
    with machine.disk.locked(_LOCK):
        if _is_open(machine, token):
            proof = {"format": _PROOF_FORMAT, "token": token, "answers": answers}
            copies.write(machine.disk, machine.layout.proof, proof)


def _is_open(machine: Machine, token: str) -> bool:
    verdict = _look(machine, token)
    return verdict is not None and verdict["outcome"] == "open"


def _look(machine: Machine, token: str) -> Verdict | None:
    proof = copies.read(machine.disk, machine.layout.proof, _PROOF_FORMAT).record
    if proof and proof["token"] == token:
        return Verdict(token=token, outcome="proved", answers=proof["answers"], reason="", culprits=[])
    try:
        opened: _Opened = json.loads(machine.disk.read(_OPENED))
    except (FileNotFoundError, ValueError):
        return None
    verdict = opened["verdict"]
    if verdict["token"] != token:
        return None
    if verdict["outcome"] == "open" and machine.clock.monotonic() > opened["deadline"]:
        return decide.failed(token, "it was not proved within twice sparkfleet_start_timeout")
    return verdict


def _save(machine: Machine, opened: _Opened) -> None:
    files.write(_OPENED, json.dumps(opened), disk=machine.disk)
