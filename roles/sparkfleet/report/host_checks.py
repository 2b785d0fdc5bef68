"""The verdict of each check of the hosts, from planning the roles that make them."""

import re
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Literal, NamedTuple

from sparkfleet import patches, preflight, stages
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Cell, StagedRelease
from sparkfleet.release import steps
from sparkfleet.release.plan import Change, Problem, Role, Run
from sparkfleet.release.steps import Step
from sparkfleet.remote.node import Node
from sparkfleet.report.reach import Fleet
from sparkfleet.status.lost import drop_lost

# The later roles download the stack's sources and ask the Hub, and a report sends nothing.
ROLES = (*takewhile(lambda role: role is not patches.series, stages.PROVISION), preflight.capacity)
# The checks that each of those roles decides. `disk` and `memory` go by what later roles would do.
JUDGED = {
    "Hosts": ("access", "architecture", "port"),
    "System": ("sbsa-watchdog",),
    "CUDA": ("drift", "driver", "gpu", "kernel", "kho", "os", "reboot", "reboot-loop", "toolkit"),
    "Fabric": (
        *("cable", "link-speed", "management", "mtu", "nccl", "netplan"),
        *("ping", "rdma", "rendezvous", "subnet", "tcp", "wiring"),
    ),
    "Capacity": ("gpu-busy",),
}
_NO_FABRIC = ("none", "tcp", "down")


class Verdict(NamedTuple):
    word: Literal["passed", "failed", "skipped", "not run"]
    detail: str = ""


@dataclass
class Planned:
    run: Run
    finished: dict[Role, Step] = field(default_factory=dict)

    def problems(self, node: Node) -> list[Problem]:
        found = [item for item in self.run.items if isinstance(item, Problem)]
        return [problem for problem in found if problem.node in (node, None)]

    def verdict(self, node: Node, check: str) -> Verdict:
        messages = [problem.message for problem in self.problems(node) if problem.check == check]
        if messages:
            return Verdict("failed", "\n".join(messages))
        maker = next((role for role in ROLES if check in JUDGED[role.title]), None)
        if maker and self._has_judged(maker, node):
            return Verdict("passed")
        return Verdict("not run")

    def _has_judged(self, role: Role, node: Node) -> bool:
        """A check that passes yields nothing, and neither does one that was left for later."""
        if role not in self.finished:
            return False
        items = self.finished[role].items
        for item in items:
            if (
                isinstance(item, Change)
                and node in item.nodes
                and re.match("check|stop|reboot", item.summary)
            ):
                return False
            if isinstance(item, Problem) and item.node in (node, None) and item.check in (None, "reboot"):
                return False

        cells = {
            cell.column: cell.text for cell in self.run.items if isinstance(cell, Cell) and cell.node is node
        }
        [cluster] = self.run.clusters
        if role.title == "CUDA":
            return "driver" in cells
        if role.title == "Fabric":
            return cluster.complete and cells.get("fabric", "none") not in _NO_FABRIC
        if role is preflight.capacity:
            return "fabric" in cells and cells.get("driver", "none") != "none"
        return not self.finished[role].touches(node.name)


def plan(fleet: Fleet, cluster: Cluster) -> Planned:
    planned = Planned(Run([cluster], dry=True))
    if not (cluster.is_whole and cluster.nodes):
        return planned
    for role in ROLES:
        if role is preflight.capacity:
            # It looks for other users of the GPU only where there is a release to start.
            planned.run.items.append(StagedRelease(cluster, id=""))
        made = fleet.attempt(f"The role {role.title}", partial(steps.plan, planned.run, [role], False))
        if made:
            planned.finished[role] = made[0]
        elif drop_lost(cluster):
            return plan(fleet, cluster)
    return planned
