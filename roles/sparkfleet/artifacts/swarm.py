"""Which file moves where next. Only bookkeeping: nothing here touches a node.

Each file travels round the nodes in rank order, so every node sends and receives it once, and all links
work at the same time. That order is also a ring's cabling. Where a link is missing, the next node serves.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum

_BATCH_BYTES = 8 << 20  # small files share one call
_BATCH_FILES = 200
_HASHERS = 8

Routes = dict[tuple[str, str], list[str]]  # (sender, receiver) -> the sender's addresses


class Kind(Enum):
    ADOPT = "from a copy on the node"
    ENTER = "from outside the cluster"
    PULL = "from a peer"


@dataclass(frozen=True)
class Move:
    kind: Kind
    node: str
    sizes: dict[str, int]  # by hash
    sender: str = ""


def streams_for(sizes: Iterable[int]) -> int:
    """Streams fill a fast link, but each node lags its sender by the files in flight: about 1 in 20."""
    return max(2, min(8, sum(size >= _BATCH_BYTES for size in sizes) // 20))


class Swarm:
    def __init__(self, nodes: list[str], sizes: dict[str, int], routes: Routes, entry: str | None) -> None:
        self.nodes, self.routes, self.entry = nodes, routes, entry
        # Large first, so that the last hops are short.
        self.sizes = dict(sorted(sizes.items(), key=lambda item: -item[1]))
        self.held: dict[str, set[str]] = {node: set() for node in nodes}
        self.nearby: dict[str, set[str]] = {node: set() for node in nodes}  # unverified copies
        self.partial: dict[str, dict[str, int]] = {node: {} for node in nodes}  # bytes so far
        self.failed: set[str] = set()  # these take no more files
        self._busy: dict[str, set[str]] = {node: set() for node in nodes}
        self._running = Counter[tuple[str, bool]]()
        self.streams = streams_for(sizes.values())

    def lacking(self, node: str) -> list[str]:
        return [digest for digest in self.sizes if digest not in self.held[node]]

    def bytes_lacking(self) -> dict[str, int]:
        return {
            node: sum(max(0, self.sizes[key] - partial.get(key, 0)) for key in self.lacking(node))
            for node, partial in self.partial.items()
        }

    def start(self) -> Iterator[Move]:
        """Every move that can begin now. Each must be handed to `end`."""
        for node in (node for node in self.nodes if node not in self.failed):
            for local, limit in ((True, _HASHERS), (False, self.streams)):
                while self._running[node, local] < limit and (move := self._next(node, local)):
                    self._running[node, local] += 1
                    self._busy[node].update(move.sizes)
                    yield move

    def end(self, move: Move) -> None:
        """Add what the move brought to `held` first."""
        self._running[move.node, move.kind is Kind.ADOPT] -= 1
        self._busy[move.node] -= move.sizes.keys()
        self.nearby[move.node] -= move.sizes.keys()

    def _next(self, node: str, local: bool) -> Move | None:
        move = None
        for digest in self.lacking(node):
            if digest in self._busy[node] or local != (digest in self.nearby[node]):
                continue
            way = (Kind.ADOPT, "") if local else self._way(node, digest)
            move = move or (Move(way[0], node, {}, way[1]) if way else None)
            if move and way == (move.kind, move.sender):
                move.sizes[digest] = self.sizes[digest]
                if sum(move.sizes.values()) >= _BATCH_BYTES or len(move.sizes) == _BATCH_FILES:
                    break
        return move

    def _way(self, node: str, digest: str) -> tuple[Kind, str] | None:
        """From the nearest holder upstream for which this node is next in line."""
        at = self.nodes.index(node)
        waiting: list[str] = []
        for other in reversed(self.nodes[at + 1 :] + self.nodes[:at]):
            if digest not in self.held[other]:
                waiting += [] if other in self.failed else [other]
            elif self.routes.get((other, node)) and not any(self.routes.get((other, to)) for to in waiting):
                return Kind.PULL, other
        expected = any(digest in self.nearby[other] for other in self.nodes if other not in self.failed)
        inside = expected or any(digest in held for held in self.held.values())
        return (Kind.ENTER, "") if node == self.entry and not inside else None
