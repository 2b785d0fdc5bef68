"""Carries out a swarm's moves until every node holds the artifact, or cannot get further."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import gevent

from sparkfleet import console
from sparkfleet.artifacts.ledger import Ledger, shortfall
from sparkfleet.artifacts.origin import Origin
from sparkfleet.artifacts.progress import Meter
from sparkfleet.artifacts.swarm import Kind, Move, Routes, Swarm
from sparkfleet.remote.channel import Unreachable
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.artifacts import copies, peers, pool, staging
from sparkfleet_runtime.node.artifacts.manifest import sizes
from sparkfleet_runtime.node.gauge import END
from sparkfleet_runtime.wording import amount

_TRIES = 3
_STAGGER = 0.5  # seconds
_STAGGERED_BYTES = 16 << 20  # Less is hashed too soon to leave a link idle.


class Spread:
    def __init__(self, origin: Origin, nodes: Sequence[Node], routes: Routes) -> None:
        self._origin = origin
        self._nodes = {node.name: node for node in nodes}
        entry = origin.entry.name if origin.entry else None
        self._swarm = Swarm(list(self._nodes), sizes(origin.files), routes, entry)
        self._ledger = Ledger(origin, self._swarm)
        self._begun = Counter[str]()  # moves over the network, by node
        self._password = secrets.token_hex(32)
        self._places: dict[str, dict[str, list[str]]] = {}
        self._ports: dict[str, dict[str, int]] = {}

    def run(self) -> None:
        """Nodes that can finish do so, whatever happens to the others."""
        try:
            self._on_working_nodes(list(self._nodes.values()), self._open)
            self._move_all()
        finally:
            each(self._nodes.values(), _close)
        whole = [node for name, node in self._nodes.items() if not self._swarm.lacking(name)]
        whole = self._on_working_nodes(whole, lambda node: node.call(staging.assemble, self._origin.files))
        if whole:
            self._origin.accept(whole)
            whole = self._on_working_nodes(whole, lambda node: node.call(staging.seal, self._origin.files))
        if len(whole) < len(self._nodes):
            raise SparkfleetError(self._ledger.explain())

    def _on_working_nodes(self, nodes: list[Node], step: Callable[[Node], object]) -> list[Node]:
        """Runs the step on those that have not failed, and returns those that still have not."""

        def attempt(node: Node) -> None:
            with self._recording_failure(node):
                step(node)

        each([node for node in nodes if node.name not in self._swarm.failed], attempt)
        return [node for node in nodes if node.name not in self._swarm.failed]

    @contextmanager
    def _recording_failure(self, node: Node) -> Iterator[None]:
        """An error stops this node alone, and is reported once the others have finished."""
        try:
            yield
        except (SparkfleetError, OSError) as error:
            self._swarm.failed.add(node.name)
            self._ledger.failures.setdefault(node.name, self._shortfall(node, str(error)) or str(error))

    def _shortfall(self, node: Node, error: str) -> str | None:
        if not pool.is_full(error):
            return None
        with suppress(SparkfleetError):
            status = node.call(pool.status)
            self._swarm.partial[node.name] = status["partial"]
            needed = self._swarm.bytes_lacking()[node.name]
            if status["free"] < needed:
                return shortfall(node, needed, status["free"])
        return None

    def _open(self, node: Node) -> None:
        holdings = node.call(staging.begin, self._origin.files, self._origin.folders(node))
        self._places[node.name] = holdings["places"]
        self._swarm.partial[node.name] = holdings["partial"]
        self._swarm.unverified[node.name].update(holdings["places"].keys() - holdings["held"])
        outward = {to: route for (sender, to), route in self._swarm.routes.items() if sender == node.name}
        addresses = sorted({address for route in outward.values() for address in route})
        ports = node.call(peers.serve, addresses, node.settings.sync_port or 0, self._password)
        for to, route in outward.items():
            for address in set(route) - ports.keys():
                self._drop_address(node.name, to, address, "nothing can listen there")
        self._ports[node.name] = ports
        self._swarm.held[node.name].update(holdings["held"])

    def _move_all(self) -> None:
        lacking = self._swarm.bytes_lacking()
        meter = Meter(lacking)
        doing = f"Copying {amount(sum(lacking.values()))}"
        watchers = [gevent.spawn(self._poll_progress, node) for node in self._nodes.values()]
        jobs: list[gevent.Greenlet[..., None]] = []
        try:
            while True:
                for move in self._swarm.start():
                    jobs.append(gevent.spawn(self._move, move))
                if not jobs:
                    break
                for job in gevent.joinall(jobs, timeout=1, count=1, raise_error=True):
                    jobs.remove(job)
                if line := meter.line(self._swarm.bytes_lacking()):
                    console.say(f"    {doing}: {line}{END}")
        finally:
            gevent.killall([*jobs, *watchers])

    def _poll_progress(self, node: Node) -> None:
        with suppress(SparkfleetError):
            while True:
                gevent.sleep(1)
                self._swarm.partial[node.name] = node.call(peers.heartbeat)["partial"]

    def _move(self, move: Move) -> None:
        node = self._nodes[move.node]
        with self._recording_failure(node):
            if move.kind is Kind.ADOPT:
                places = {digest: self._places[node.name][digest] for digest in move.sizes}
                self._swarm.held[node.name].update(node.call(copies.adopt, places))
            elif move.kind is Kind.ENTER:
                self._stagger(move)
                self._enter(move)
            else:
                self._stagger(move)
                self._pull(move)
        self._swarm.end(move)

    def _stagger(self, move: Move) -> None:
        """Streams that start together also stop together to hash, and then the link is idle."""
        earlier = self._begun[move.node]
        self._begun[move.node] += 1
        if earlier < self._swarm.streams and sum(move.sizes.values()) >= _STAGGERED_BYTES:
            gevent.sleep(earlier * _STAGGER)

    def _enter(self, move: Move) -> None:
        receipt = self._origin.fetch(move.sizes)
        damaged = self._record_receipt(move, receipt)
        if damaged:
            raise SparkfleetError(self._ledger.bad_source(damaged[0]))
        if receipt["error"] and not receipt["advanced"]:
            tries = self._ledger.count("stall", min(move.sizes))
            if tries == _TRIES:
                raise SparkfleetError(f"{move.node}: {receipt['error']}.")
            gevent.sleep(tries)

    def _pull(self, move: Move) -> None:
        route = self._swarm.routes[move.sender, move.node]
        if not route:
            return
        # Streams take turns on a socket's twin interfaces.
        address = route.pop(0)
        route.append(address)
        port = self._ports[move.sender][address]
        receipt = self._nodes[move.node].call(peers.pull, address, port, self._password, move.sizes)
        for digest in self._record_receipt(move, receipt):
            self._replace_damaged(move, digest)
        if receipt["error"] and not receipt["advanced"]:
            self._drop_address(move.sender, move.node, address, receipt["error"])

    def _record_receipt(self, move: Move, receipt: pool.Receipt) -> list[str]:
        """Returns the files that came wrong again. Once may be due to a part left by an earlier run."""
        self._swarm.held[move.node].update(receipt["good"])
        if pool.is_full(receipt["error"] or ""):
            raise SparkfleetError(f"{move.node}: {receipt['error']}. Make room there.")
        return [key for key in receipt["bad"] if self._ledger.count(move.sender, move.node, key) > 1]

    def _replace_damaged(self, move: Move, digest: str) -> None:
        paths = [path for path, entry in self._origin.files.items() if entry[1] == digest]
        if self._ledger.count("damaged", move.node, digest) > len(self._nodes):
            raise SparkfleetError(
                f"{move.node}: {paths[0]} keeps arriving damaged. Check its memory and disk."
            )
        sender = self._nodes[move.sender]
        sender.say(f"its copy of {paths[0]} is damaged, and will be replaced")
        self._swarm.held[sender.name].discard(digest)
        self._swarm.unverified[sender.name].update({digest} & self._places[sender.name].keys())
        with self._recording_failure(sender):
            sender.call(staging.note_damage, self._origin.files, paths)

    def _drop_address(self, sender: str, to: str, address: str, cause: str) -> None:
        route = self._swarm.routes[sender, to]
        if address in route:
            route.remove(address)
            self._ledger.lost_links[to] = f"cannot fetch from {sender} at {address} ({cause})"
            self._nodes[to].say(self._ledger.lost_links[to])


def _close(node: Node) -> None:
    with suppress(Unreachable):
        node.call(peers.close)
