"""Hosts that join a cluster or leave it. The controller reaches only those that the inventory lists."""

from collections.abc import Iterator

from sparkfleet.cluster.cluster import count_hosts
from sparkfleet.cluster.observed import Observed
from sparkfleet.release.plan import Note, Run
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.serving import control
from sparkfleet_runtime.node.serving.report import Report
from sparkfleet_runtime.node.state import Deployment, Launch, place_of
from sparkfleet_runtime.wording import some

_STOP_SECONDS = 20  # for a rank to end, once its watchdog has heard of the stop


def notes(seen: Observed, launch: Launch) -> Iterator[Note]:
    """What the plan says of a switch that moves the ranks."""
    name = seen.cluster.name
    for node in seen.strangers:
        yield Note(f"{node} has a record of {_whose(seen, node)}. Its rank there stops, as it joins {name}")
    current = seen.state["current"]
    if not current or place_of(current) == place_of(launch):
        return
    before, after = len(current["addresses"]), len(launch["addresses"])
    if before != after:
        yield Note(f"{name} {'grows' if after > before else 'shrinks'} from {count_hosts(before)} to {after}")
    if not seen.active:
        return
    owners = seen.placement(current)
    if gone := [address for address, node in owners.items() if not node]:
        yield Note(f"No host of the inventory has {some(gone)}. A node that has left stops its rank itself")
    if not owners[current["addresses"][0]]:
        yield Note("Rank 0 is among them, so requests that run there cannot be drained")
    yield Note(
        "The ranks' addresses, their order or the watchdogs' port change, so the cluster is stopped "
        "first. If that fails and this run is interrupted, it stays stopped"
    )


def _whose(seen: Observed, node: Node) -> str:
    recorded = seen.surveys[node]["state"].get("cluster")
    if recorded and recorded == seen.stored.get("cluster"):
        return "an earlier launch, from before it left"
    return f"another cluster ({recorded['name']})" if recorded else "another cluster"


class Leavers:
    """The nodes of a launch that the inventory no longer lists. A node that stays asks their watchdogs."""

    def __init__(self, old: Deployment, owners: dict[str, Node | None]) -> None:
        self._old = old
        self._witness = next(filter(None, owners.values()), None)
        self.addresses = [address for address, node in owners.items() if not node]

    def await_stop(self, run: Run) -> None:
        """The cluster must be stopped. Their ranks could otherwise call on those of the next launch."""
        deadline = run.now() + _STOP_SECONDS
        reports = self._reports()
        while any(map(_runs, reports.values())) and run.now() < deadline:
            run.sleep(0.2)
            reports = self._reports()
        for address in self.addresses:
            if address not in reports:
                run.say(
                    f"    {address} does not answer. If it is on, its rank stops once it misses the others"
                )
            elif _runs(reports[address]):
                run.warn(f"{address} has left, and its rank still runs. Stop sparkfleet-serve there.")
            else:
                run.say(f"    {address} has left, and its rank has stopped")

    def obstacle_to_return(self) -> str | None:
        """Why the launch cannot start again with them."""
        head = self._old["addresses"][0]
        if head in self.addresses:
            return f"needs its rank 0 at {head}, which the inventory no longer lists"
        reports = self._reports()
        for address in self.addresses:
            if address not in reports:
                return f"needs a node at {address}"
        return None

    def _reports(self) -> dict[str, Report]:
        """Those of the nodes that answer, and that serve no other cluster by now."""
        if not (self._witness and self.addresses):
            return {}
        answers = self._witness.call(control.reports_at, self.addresses, self._old["watch_port"])
        reports = {}
        for address, seen in zip(self.addresses, answers, strict=True):
            rank = self._old["addresses"].index(address)
            if seen and seen["rank"] == rank and seen["token"] in (None, self._old["token"]):
                reports[address] = seen
        return reports


def _runs(seen: Report) -> bool:
    return seen["pid"] is not None
