"""Ends serving before anything is deleted, unless that would break a cluster that is to go on."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from sparkfleet.cluster.observed import Observed
from sparkfleet.release.draining import finish_requests
from sparkfleet.release.plan import Change, Cost, Item, Note, Problem, Run
from sparkfleet.release.steps import problem_lines
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.removal import course, services
from sparkfleet_runtime.node.removal.survey import RemovalSurvey
from sparkfleet_runtime.node.serving import control
from sparkfleet_runtime.wording import some


def plan(run: Run, due: Mapping[Node, RemovalSurvey]) -> Iterator[Item]:
    """It writes no state, so that it works on a full disk and over damaged records."""
    observed = each(run.clusters, Observed)
    for seen in observed:
        yield from _peers_left_behind(seen, observed)
    is_serving = any(survey["running"] for seen in observed for survey in seen.surveys.values())
    summary = "let running requests finish, and stop serving" if is_serving else "stop sparkfleet's services"
    yield Change(list(due), summary, partial(_stop, run, due), cost=Cost(stop=is_serving))


def _stop(run: Run, due: Mapping[Node, RemovalSurvey]) -> None:
    # The plan may have waited long for its answer, and ranks start by themselves.
    observed = each(run.clusters, Observed)
    items = [item for seen in observed for item in _peers_left_behind(seen, observed)]
    if lines := problem_lines(item for item in items if isinstance(item, Problem)):
        raise SparkfleetError("\n".join(["Nothing was changed.", *lines]))

    def stop(seen: Observed) -> None:
        for head, launch in seen.endpoints().items():
            finish_requests(run, head, launch)
        nodes = [node for node in seen.cluster.nodes if node in due]
        each(nodes, lambda node: node.call(services.silence))
        each(nodes, lambda node: node.call(services.stop))

    each(observed, stop)
    each(due, lambda node: node.call(course.begin, [root["path"] for root in due[node]["roots"]]))


def _peers_left_behind(seen: Observed, observed: Sequence[Observed]) -> Iterator[Problem | Note]:
    """It goes by each node's own launch, since an inventory may list a host apart from its cluster."""
    for node, survey in seen.surveys.items():
        stored = survey["state"]
        launch = state.find(stored, survey["watch"]["token"]) or stored["current"]
        if not launch:
            continue
        others = _outside_the_run(seen, observed, launch)
        # Hosts that do not answer were meant to be cleared too.
        if len(others) <= len(seen.cluster.unreachable):
            continue
        # A rank that is cut off from all the others may run on, and is of no use to them.
        if survey["running"] and node.call(services.reaches_any, others, launch["watch_port"]):
            yield Problem(
                node,
                None,
                f"serves together with {some(others)}, which this run leaves out and which cannot serve "
                "without it. Take it out of the inventory and run deploys/serve.py first, or run "
                "deploys/stop.py, or remove all of the cluster's hosts.",
            )
        else:
            yield Note(
                f"{node} last served with {some(others)}. If their inventory still lists it, they cannot "
                "serve until you take it out and run deploys/serve.py"
            )


def _outside_the_run(seen: Observed, observed: Sequence[Observed], launch: state.Deployment) -> list[str]:
    """Another cluster may have the same addresses, so its hosts count only if they hold this launch."""
    peers = []
    for other in observed:
        for node, survey in other.surveys.items():
            if other is seen or state.find(survey["state"], launch["token"]):
                peers.append(node)
    addresses = launch["addresses"]
    owned = each(peers, lambda node: node.call(control.own_addresses, addresses))
    return [address for address in addresses if not any(address in own for own in owned)]
