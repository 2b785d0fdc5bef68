"""The checks, as an operator reads of them."""

from collections.abc import Iterator, Mapping

from sparkfleet.checks.trial import Trial
from sparkfleet.release.steps import names
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.builds.stamps import ALL_REDUCE, BACKEND, ENGINE, FLAGS, Outcome
from sparkfleet_runtime.wording import grouped

_CLAIMS = {
    FLAGS: "this release's vLLM takes every flag of the launch",
    BACKEND: "the expert kernels agree with the reference",
    ALL_REDUCE: "the ranks can sum a tensor, and how fast",
    ENGINE: "vLLM generates from a small model with dummy weights",
}


def claim(trial: Trial, check: str) -> str:
    text = _CLAIMS[check]
    if check == ENGINE and trial.wish.names:
        text += f", with {' and '.join(trial.wish.names)}"
    return text


def results(check: str, outcomes: Mapping[Node, Outcome]) -> Iterator[str]:
    texts = {node: _result(check, found) for node, found in outcomes.items()}
    return (f"{check} passed on {names(nodes)}: {text}" for text, nodes in grouped(texts.items()).items())


def _result(check: str, outcome: Outcome) -> str:
    if check == BACKEND:
        return f"the experts run on {outcome['backend']}: {outcome['text']}"
    if left_out := outcome.get("left_out"):
        return f"without {' and '.join(left_out)}, {outcome['text']}"
    return outcome["text"]


def postponements(check: str, obstacles: Mapping[Node, str]) -> Iterator[str]:
    for reason, nodes in grouped(obstacles.items()).items():
        when = "It runs in the next switch, after the drain, and if it fails the switch is undone"
        yield f"The check {check} is put off: on {names(nodes)} {reason}. {when}."
