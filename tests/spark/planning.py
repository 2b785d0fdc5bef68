"""Nodes that answer from data, for planning a role without hosts."""

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release.plan import Change, Problem, Run
from sparkfleet.release.steps import problem_lines
from sparkfleet.remote.node import Node
from sparkfleet.site.settings import Settings
from sparkfleet.site.stack import find_stack


class Described(Node):
    def __init__(self, rank, settings, answer):
        super().__init__(f"spark-{rank + 1}", rank, settings, session=None)
        self.answer = answer
        self.facts = {"machine": "aarch64", "boot_id": self.name, "ssh_address": f"192.0.2.{11 + rank}"}

    def call(self, function, *args):
        return self.answer(self, function, *args)


class Plan:
    """`answer(node, function, *args)` stands for the node. Keywords are settings."""

    def __init__(self, answer, *, size=4, ranks=None, stack=None, **settings):
        nodes = [Described(rank, Settings(**settings), answer) for rank in range(size)]
        ranks = range(size) if ranks is None else ranks
        members = {node.name: node.settings for node in nodes}
        self.cluster = Cluster("lab", stack or find_stack("gb10"), members, [nodes[rank] for rank in ranks])
        self.run = Run([self.cluster], dry=True)

    def of(self, role):
        for item in role.plan(self.run):
            self.run.items.append(item)
        return self

    def items(self, kind):
        return [item for item in self.run.items if isinstance(item, kind)]

    @property
    def checks(self):
        return {problem.check for problem in self._standing}

    @property
    def problems(self):
        return "\n".join(problem_lines(self._standing))

    def changes(self, rank=0):
        node = self.cluster.nodes[rank]
        return [change.summary for change in self.items(Change) if node in change.nodes]

    @property
    def _standing(self):
        return [problem for problem in self.items(Problem) if not self.run.skips(problem)]
