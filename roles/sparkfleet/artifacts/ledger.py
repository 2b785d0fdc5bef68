"""What went wrong while an artifact spread, and how to tell the operator."""

from collections import Counter
from collections.abc import Iterator

from sparkfleet.artifacts.origin import Origin
from sparkfleet.artifacts.progress import count_files
from sparkfleet.artifacts.swarm import Swarm
from sparkfleet.remote.node import Node
from sparkfleet_runtime.wording import amount

_RESUME = "What has arrived is kept, and the next run resumes from there."


class Ledger:
    def __init__(self, origin: Origin, swarm: Swarm) -> None:
        self._origin, self._swarm = origin, swarm
        self._setbacks = Counter[tuple[str, ...]]()
        self.failures: dict[str, str] = {}  # why a node stopped
        self.lost_links: dict[str, str] = {}  # the last that each node lost

    def count(self, *setback: str) -> int:
        """Notes one more setback of this kind, and returns how many there have been."""
        self._setbacks[setback] += 1
        return self._setbacks[setback]

    def bad_source(self, digest: str) -> str:
        return (
            f"{self._origin.paths()[digest]} of {self._origin.name} does not have its listed sha256, "
            f"{digest}. It is damaged, or changed during the run. Download it again."
        )

    def explain(self) -> str:
        return "\n".join([*self._causes(), *self._effects(), _RESUME])

    def _causes(self) -> list[str]:
        if self.failures:
            return list(self.failures.values())
        # No node failed, so a file that none holds was wrong at its source.
        held_nowhere = set(self._swarm.sizes)
        for held in self._swarm.held.values():
            held_nowhere -= held
        return [self.bad_source(digest) for digest in sorted(held_nowhere)]

    def _effects(self) -> Iterator[str]:
        for name, size in self._swarm.bytes_lacking().items():
            missing = self._swarm.lacking(name)
            if not missing:
                continue
            line = f"{name} still lacks {amount(size)} in {count_files(len(missing))}"
            if name in self.lost_links:
                line += f": it {self.lost_links[name]}. Check the cable and firewall"
            yield f"{line}."


def shortfall(node: Node, needed: int, free: int) -> str:
    return (
        f"{node.name}: the disk under {node.layout.root} is full. The artifact needs {amount(needed)} more "
        f"and {amount(free)} is free: {amount(needed - free)} short. Make room there."
    )
