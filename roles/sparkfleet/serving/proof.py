"""Whether a deployment serves, and answers as the last one did."""

import math
import statistics
from collections.abc import Iterator, Sequence

import gevent

from sparkfleet.release.plan import Run
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.process import tail
from sparkfleet_runtime.node.serving import control, report
from sparkfleet_runtime.node.serving.report import Report
from sparkfleet_runtime.node.state import Answer, Deployment, Policy

_GATHER_SECONDS = 90  # for four watchdogs to stop their ranks and find each other
_QUICK_SECONDS = 3  # after which looking often would only take CPU time from the starting ranks
_FAR = 100.0  # for a token that is no longer among the likeliest


def prove(run: Run, nodes: Sequence[Node], deployment: Deployment, policy: Policy) -> list[Answer]:
    """Waits for all four ranks, and returns their answers to the fixed prompts."""
    head = _await_serving(run, nodes, deployment)
    asking = gevent.spawn(_ask, head, deployment, policy)
    try:
        # A rank that dies now would leave the request hanging.
        while not asking.ready():
            run.sleep(0.2)
            _reports(nodes, deployment)
    finally:
        asking.kill()
    _reports(nodes, deployment)
    if isinstance(answers := asking.get(), SparkfleetError):
        raise SparkfleetError(f"{answers}{_logs([head])}")
    return answers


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


def _ask(head: Node, deployment: Deployment, policy: Policy) -> list[Answer] | SparkfleetError:
    try:
        return head.call(control.answers, deployment, policy["start_timeout"])
    except SparkfleetError as error:
        return error


def _await_serving(run: Run, nodes: Sequence[Node], deployment: Deployment) -> Node:
    began = waiting_since = run.now()
    announced = False
    while True:
        reports = _reports(nodes, deployment)
        head = next((node for node, seen in reports.items() if seen.phase != "waiting"), None)
        if head and reports[head].phase == "serving":
            return head
        if head:
            if not announced:
                run.say(f"    Four ranks are starting. Follow one: journalctl -fu sparkfleet-serve on {head}")
            waiting_since, announced = run.now(), True
        elif run.now() - waiting_since > _GATHER_SECONDS:
            raise SparkfleetError(_why_waiting(nodes, reports))
        run.sleep(1 if head and run.now() - began > _QUICK_SECONDS else 0.2)


def _reports(nodes: Sequence[Node], deployment: Deployment) -> dict[Node, Report]:
    """Of the nodes that have taken up this deployment. Raises if the cluster has given up."""
    found = each(nodes, lambda node: report.Report(**node.call(control.watch_report)))
    reports = {
        node: seen for node, seen in zip(nodes, found, strict=True) if seen.token == deployment["token"]
    }
    for seen in reports.values():
        if seen.phase == "down":
            culprits = [node for node in reports if reports[node].rank in seen.culprits]
            raise SparkfleetError(f"{seen.reason}.{_logs(culprits)}")
    return reports


def _why_waiting(nodes: Sequence[Node], reports: dict[Node, Report]) -> str:
    lines = [f"The ranks did not start within {_GATHER_SECONDS} s."]
    for node in nodes:
        if node not in reports:
            lines.append(f"{node}: the watchdog does not react. See journalctl -u sparkfleet-watch there.")
        elif reports[node].trouble:
            lines.append(f"{node}: {reports[node].trouble}")
        elif reports[node].waiting_for:
            lines.append(
                f"{node}: waiting for {reports[node].waiting_for}. Check for a firewall between them."
            )
    return "\n".join(lines)


def _logs(nodes: Sequence[Node]) -> str:
    logs = each(nodes, lambda node: "\n".join(node.call(control.log)))
    return "".join(f"\n{node}'s log:{tail(log, 30)}" for node, log in zip(nodes, logs, strict=True))
