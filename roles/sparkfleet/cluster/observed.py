"""What a cluster's nodes say that they are doing."""

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.serving import control, report


class Observed:
    def __init__(self, cluster: Cluster) -> None:
        surveys = each(cluster.nodes, lambda node: node.call(control.survey))
        self.surveys = dict(zip(cluster.nodes, surveys, strict=True))
        self.reports = {node: report.Report(**survey["watch"]) for node, survey in self.surveys.items()}
        states = [survey["state"] for survey in surveys]
        self.state = max(states, key=lambda found: found["serial"], default=state.empty())
        self.agreed = all(found == self.state for found in states)
        self.active = state.active(self.state)
        # The inventory's order may have changed since the ranks started.
        self.head = next((node for node, seen in self.reports.items() if seen.rank == 0), None)

    @property
    def phase(self) -> str:
        return self.reports[self.head].phase if self.head else "waiting"

    @property
    def is_serving(self) -> bool:
        return (
            bool(self.active) and self.phase == "serving" and all(s["running"] for s in self.surveys.values())
        )
