"""Rank 0 puts the parts of an exam to its engine."""

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.serving.client import NoAnswer, Server
from sparkfleet_runtime.node.serving.exam import needle, questions, tool_call
from sparkfleet_runtime.node.serving.exam.asking import CannotAsk, Examinee, Result
from sparkfleet_runtime.node.state import Exam, Finding, Part, Way

ANSWERS, NEEDLE, TOOL_CALL = "answers", "needle", "tool-call"
_ASK = {ANSWERS: questions.ask, NEEDLE: needle.ask, TOOL_CALL: tool_call.ask}


def sit(server: Server, exam: Exam, timeout: float) -> list[Finding]:
    """Raises at the first part that the model must pass and does not."""
    examinee = Examinee(server, exam["chat"], server.context(timeout), timeout)
    return [_finding(examinee, part) for part in exam["parts"]]


def _finding(examinee: Examinee, part: Part) -> Finding:
    name, excuse = part["name"], part["excuse"]
    mistakes = []
    for way in part["ways"]:
        try:
            result = _result(examinee, name, way)
        except CannotAsk as reason:
            return Finding(name=name, passed=None, detail=str(reason))
        if result.passed:
            return Finding(name=name, passed=way, detail=result.detail)
        mistakes.append(result.detail)
    if not excuse:
        raise SparkfleetError(f"the model answers wrongly: {mistakes[0]} [check: {name}]")
    detail = f"{excuse} ({mistakes[0]})" if mistakes else excuse
    return Finding(name=name, passed=None, detail=detail)


def _result(examinee: Examinee, name: str, way: Way) -> Result:
    """A refusal, as by a chat template, is a wrong answer. Silence is for the watchdog to judge."""
    try:
        return _ASK[name](examinee, way)
    except NoAnswer:
        raise
    except SparkfleetError as error:
        return Result(False, str(error))
