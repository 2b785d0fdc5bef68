"""Waiting for the nodes, which start and judge a launch by themselves."""

from collections.abc import Mapping, Sequence

from sparkfleet.cluster import health
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.put_off import Hold
from sparkfleet.release.plan import Run
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.process import tail
from sparkfleet_runtime.node.serving import control, trial
from sparkfleet_runtime.node.serving.report import Report
from sparkfleet_runtime.node.serving.trial import GATHER_SECONDS, THE_CHECKS
from sparkfleet_runtime.node.state import Deployment, Policy

_QUICK_SECONDS = 3  # after which looking often would only take CPU time from the starting ranks
_FOLLOW = "deploys/logs.py --data sparkfleet_logs_follow=true"
_NO_REACTION = "the watchdog does not react. See journalctl -u sparkfleet-watch there."


class _Pace:
    """Sleeps between looks, and says once that the ranks are starting."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._began = run.now()
        self._has_announced = False

    @property
    def seconds(self) -> float:
        return self._run.now() - self._began

    def sleep(self, seen: Report | None) -> None:
        if seen and seen["phase"] == "starting" and not self._has_announced:
            self._run.say(f"    The ranks are starting. To follow them: {_FOLLOW}")
            self._has_announced = True
        self._run.sleep(0.2 if self.seconds < _QUICK_SECONDS else 1)


def for_room(run: Run, head: Node, hold: Hold) -> None:
    """Returns when no rank runs, and each node has the firewall of the held trial."""
    pace = _Pace(run)
    while True:
        hold.renew()
        seen = head.call(control.watch_report)
        if seen["token"] == hold.token and seen["waiting_for"] == THE_CHECKS:
            return
        _require_reaction(head, seen, hold.token, pace)
        pace.sleep(None)


def for_verdict(run: Run, head: Node, token: str) -> None:
    """Returns when the trial has ended, which it does by its deadline at the latest."""
    pace = _Pace(run)
    while (verdict := head.call(trial.look, token)) and verdict["outcome"] == "open":
        seen = head.call(control.watch_report)
        _require_reaction(head, seen, token, pace)
        pace.sleep(seen if seen["token"] == token else None)


def for_service(run: Run, cluster: Cluster, deployment: Deployment, policy: Policy) -> None:
    """Returns when a launch that was proved before is seen to work."""
    pace = _Pace(run)
    gathered_at = 0.0
    # The watchdog may first have to notice a hang, and then to start the ranks again.
    limit = policy["hang_timeout"] + GATHER_SECONDS + policy["start_timeout"]
    while pace.seconds < limit:
        answers = each(cluster.nodes, lambda node: node.call(control.watch_report))
        reports = dict(zip(cluster.nodes, answers, strict=True))
        head = _head_of(reports, deployment)
        seen = reports[head] if head else None
        if seen and seen["phase"] == "down":
            raise SparkfleetError(f"{seen['reason']}.{logs(reports, seen['culprits'], deployment['token'])}")
        if head and seen and seen["phase"] == "serving":
            found = health.examine(cluster, head, reports, deployment, run.sleep)
            if found.makes_progress:
                return
        if seen and seen["phase"] != "waiting":
            gathered_at = pace.seconds
        elif pace.seconds - gathered_at > GATHER_SECONDS:
            raise SparkfleetError(_why_waiting(reports, deployment))
        pace.sleep(seen)
    raise SparkfleetError(f"The ranks gave no completion within {limit:.0f} s. Run deploys/status.py.")


def logs(reports: Mapping[Node, Report], ranks: Sequence[int], token: str) -> str:
    nodes = [node for node, seen in reports.items() if seen["rank"] in ranks]
    found = each(nodes, lambda node: "\n".join(node.call(control.log, token)))
    return "".join(f"\n{node}'s log:{tail(log, 30)}" for node, log in zip(nodes, found, strict=True) if log)


def _require_reaction(head: Node, seen: Report, token: str, pace: _Pace) -> None:
    if seen["token"] != token and pace.seconds > GATHER_SECONDS:
        cause = seen["obstacle"] or _NO_REACTION
        raise SparkfleetError(f"the ranks did not start within {GATHER_SECONDS} s. {head}: {cause}")


def _head_of(reports: Mapping[Node, Report], deployment: Deployment) -> Node | None:
    for node, seen in reports.items():
        if seen["rank"] == 0 and seen["token"] == deployment["token"]:
            return node
    return None


def _why_waiting(reports: Mapping[Node, Report], deployment: Deployment) -> str:
    lines = [f"The ranks did not start within {GATHER_SECONDS} s."]
    for node, seen in reports.items():
        if seen["obstacle"]:
            lines.append(f"{node}: {seen['obstacle']}")
        elif seen["token"] != deployment["token"]:
            lines.append(f"{node}: it does not hear rank 0, or {_NO_REACTION}")
        elif seen["waiting_for"]:
            lines.append(f"{node}: waiting for {seen['waiting_for']}. Check for a firewall between them.")
    return "\n".join(lines)
