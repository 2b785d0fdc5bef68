"""Building and verifying on nodes. A failure is recorded and told, and never raised."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sparkfleet import console
from sparkfleet.builds.build import Build
from sparkfleet.builds.recipe import Recipe
from sparkfleet.fusions import wording
from sparkfleet.fusions.recipe import inputs
from sparkfleet.release.steps import names
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.site import secrets
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import fusions
from sparkfleet_runtime.node.fusions import Outcome
from sparkfleet_runtime.wording import grouped

# Triton's build unpacks an LLVM of some 8 GiB.
_COMPILE_BYTES = 12 << 30


@dataclass
class Attempt:
    recipe: Recipe
    nodes: list[Node] = field(default_factory=list)
    done: list[Node] = field(default_factory=list)  # have the environment, and lend what was compiled for it
    outcomes: dict[Node, Outcome] = field(default_factory=dict)

    def run(self) -> None:
        self._trying(self._prepare)
        self._trying(self._build)
        each(self._left(), lambda node: self._trying(lambda: self._adopt(node), [node]))
        shared = grouped((node, wording.sentence(self.outcomes[node])) for node in self.nodes)
        for text, nodes in shared.items():
            console.conclude(f"Fusions on {names(nodes)}: {text}")

    def _prepare(self) -> None:
        """Node by node, so that one that is unfit does not hold the others back."""
        build = self._survey()
        compiling = any(not build.supply.holders(key) for key in self.recipe.products.values())
        needed = build.disk_bytes() + (_COMPILE_BYTES if compiling else 0)
        problems = {problem.node: problem.message for problem in build.problems()}

        def prepare(node: Node) -> None:
            if node in problems:
                raise SparkfleetError(problems[node])
            node.call(fusions.prepare, list(self.recipe.stack.packages), needed)

        each(build.lacking, lambda node: self._trying(lambda: prepare(node), [node]))

    def _build(self) -> None:
        if (build := self._survey()).lacking:
            self._trying(build.run, build.lacking)

    def _adopt(self, node: Node) -> None:
        self.outcomes[node] = node.call(fusions.adopt, self.recipe.id, inputs(self.recipe, node.settings))

    def _survey(self) -> Build:
        """This runs after planning, since earlier roles change the nodes and sources need a download."""
        return Build(self.recipe, [*self._left(), *self.done])

    def _left(self) -> list[Node]:
        return [node for node in self.nodes if node not in self.outcomes]

    def _trying(self, step: Callable[[], object], nodes: Sequence[Node] | None = None) -> None:
        try:
            step()
        except (SparkfleetError, OSError) as error:
            for node in nodes or self._left():
                self._fail(node, secrets.masked(str(error)))

    def _fail(self, node: Node, reason: str) -> None:
        key = inputs(self.recipe, node.settings)
        self.outcomes[node] = Outcome(inputs=key, state="failed", reason=reason, speed_ratio=None)
        try:
            node.call(fusions.remember, self.outcomes[node])
        except SparkfleetError as error:
            console.warn(f"the fusions' failure is not recorded, so the next deploy tries again: {error}")
