"""Decides which file moves where next. This is only bookkeeping: `spread.py` carries the moves out.

Each file travels round the nodes in rank order, so every node sends and receives it once, and all links
work at the same time. That order is also a ring's cabling. Where a link is missing, the next node serves.
Nodes are known here by their names, and files by their digests.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum

# Small files share one move, until it reaches either limit.
_BATCH_BYTES = 8 << 20
_BATCH_FILES = 200

_ADOPTIONS_PER_NODE = 8  # Each of them keeps one core hashing.
_FEWEST_STREAMS = 2
_MOST_STREAMS = 8
_FILES_PER_STREAM = 20

Routes = dict[tuple[str, str], list[str]]  # For a sender and a receiver, the sender's addresses.


class Kind(Enum):
    ADOPT = "from a copy on the node"
    ENTER = "from outside the cluster"
    PULL = "from a peer"


@dataclass(frozen=True)
class Move:
    """A batch of files that one node gets from one source."""

    kind: Kind
    node: str
    sizes: dict[str, int]  # The bytes of each file, by its digest.
    sender: str = ""  # Only a pull has one.


@dataclass(frozen=True)
class _Source:
    kind: Kind
    sender: str = ""


def streams_for(sizes: Iterable[int]) -> int:
    """Returns how many transfers a node runs at once.

    More streams fill a fast link. But a node lags behind its sender by the files that are on their way,
    so those should stay a small share of all.
    """
    large_files = [size for size in sizes if size >= _BATCH_BYTES]
    streams = len(large_files) // _FILES_PER_STREAM
    return max(_FEWEST_STREAMS, min(_MOST_STREAMS, streams))


class Swarm:
    """What each node has of one artifact, and the moves that are under way.

    The caller keeps `held`, `unverified`, `partial` and `failed` up to date. Files that no node has come
    in through the node `entry`.

    Example:

        swarm = Swarm(["a", "b"], {digest: 1024}, {("a", "b"): ["10.0.0.1"]}, entry="a")
        for move in swarm.start():
            ...  # Carry the move out.
            swarm.held[move.node].update(move.sizes)
            swarm.end(move)  # Now `start` has the next moves.
    """

    def __init__(self, nodes: list[str], sizes: dict[str, int], routes: Routes, entry: str | None) -> None:
        self.nodes = nodes
        self.routes = routes
        self.entry = entry
        self.streams = streams_for(sizes.values())
        # Large files go first, so that the last hops are short.
        self.sizes = dict(sorted(sizes.items(), key=lambda item: item[1], reverse=True))

        # A node holds a file once it has checked the digest, and only then passes it on.
        self.held: dict[str, set[str]] = {node: set() for node in nodes}
        # These files seem to lie elsewhere on the node's disk, so hashing them may save a transfer.
        self.unverified: dict[str, set[str]] = {node: set() for node in nodes}
        # This many bytes of each unfinished file have arrived.
        self.partial: dict[str, dict[str, int]] = {node: {} for node in nodes}
        # A node that has failed receives nothing more, but may still send.
        self.failed: set[str] = set()

        self._arriving: dict[str, set[str]] = {node: set() for node in nodes}
        self._adoptions = Counter[str]()
        self._transfers = Counter[str]()

    def lacking(self, node: str) -> list[str]:
        return [digest for digest in self.sizes if digest not in self.held[node]]

    def bytes_lacking(self) -> dict[str, int]:
        totals = dict.fromkeys(self.nodes, 0)
        for node in self.nodes:
            for digest in self.lacking(node):
                arrived = self.partial[node].get(digest, 0)
                totals[node] += max(0, self.sizes[digest] - arrived)
        return totals

    def start(self) -> Iterator[Move]:
        """Yields every move that can begin now. Each must be handed to `end`, whether or not it worked."""
        for node in self.nodes:
            if node in self.failed:
                continue
            yield from self._start_adoptions(node)
            yield from self._start_transfers(node)

    def end(self, move: Move) -> None:
        """Frees the move's place. Add the files that came to `held` first, or they will move again."""
        if move.kind is Kind.ADOPT:
            self._adoptions[move.node] -= 1
        else:
            self._transfers[move.node] -= 1
        self._arriving[move.node].difference_update(move.sizes)
        # A copy gets one try. If it was wrong, the file has to come over the network.
        self.unverified[move.node].difference_update(move.sizes)

    def _start_adoptions(self, node: str) -> Iterator[Move]:
        while self._adoptions[node] < _ADOPTIONS_PER_NODE:
            move = self._next_adoption(node)
            if move is None:
                return
            self._adoptions[node] += 1
            self._arriving[node].update(move.sizes)
            yield move

    def _start_transfers(self, node: str) -> Iterator[Move]:
        while self._transfers[node] < self.streams:
            move = self._next_transfer(node)
            if move is None:
                return
            self._transfers[node] += 1
            self._arriving[node].update(move.sizes)
            yield move

    def _next_adoption(self, node: str) -> Move | None:
        batch = {}
        for digest in self._wanted(node):
            if digest not in self.unverified[node]:
                continue
            batch[digest] = self.sizes[digest]
            if _is_full(batch):
                break
        if not batch:
            return None
        return Move(Kind.ADOPT, node, batch)

    def _next_transfer(self, node: str) -> Move | None:
        """The largest file that can come now decides the source, and others from there join it."""
        batch = {}
        chosen = None
        for digest in self._wanted(node):
            if digest in self.unverified[node]:
                continue
            source = self._source(node, digest)
            if source is None:
                continue
            if chosen is None:
                chosen = source
            if source != chosen:
                continue
            batch[digest] = self.sizes[digest]
            if _is_full(batch):
                break
        if chosen is None:
            return None
        return Move(chosen.kind, node, batch, chosen.sender)

    def _wanted(self, node: str) -> list[str]:
        """Lists the files that the node lacks and that no move is bringing, the largest first."""
        return [digest for digest in self.lacking(node) if digest not in self._arriving[node]]

    def _source(self, node: str, digest: str) -> _Source | None:
        """Says where the node gets the file from, or None if it has to wait."""
        sender = self._sender(node, digest)
        if sender is not None:
            return _Source(Kind.PULL, sender)
        # The way in is the slowest link, so it is only for files that no node can supply.
        if node == self.entry and not self._is_in_cluster(digest):
            return _Source(Kind.ENTER)
        return None

    def _sender(self, node: str, digest: str) -> str | None:
        """Finds the nearest node upstream that holds the file and has nobody nearer to send it to."""
        waiting: list[str] = []
        for other in self._upstream(node):
            if digest in self.held[other]:
                serves_a_nearer_node = any(self._has_route(other, nearer) for nearer in waiting)
                if self._has_route(other, node) and not serves_a_nearer_node:
                    return other
            elif other not in self.failed:
                waiting.append(other)
        return None

    def _upstream(self, node: str) -> list[str]:
        """Lists the other nodes backwards round the ring: for rank 1 of four, ranks 0, 3 and 2."""
        rank = self.nodes.index(node)
        downstream = self.nodes[rank + 1 :] + self.nodes[:rank]
        return downstream[::-1]

    def _has_route(self, sender: str, receiver: str) -> bool:
        return bool(self.routes.get((sender, receiver)))

    def _is_in_cluster(self, digest: str) -> bool:
        """Whether a node holds the file, or is about to check a copy of it."""
        for node in self.nodes:
            if digest in self.held[node]:
                return True
            if digest in self.unverified[node] and node not in self.failed:
                return True
        return False


def _is_full(batch: dict[str, int]) -> bool:
    return sum(batch.values()) >= _BATCH_BYTES or len(batch) == _BATCH_FILES
