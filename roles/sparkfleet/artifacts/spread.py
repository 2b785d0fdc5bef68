"""Carries out a swarm's moves until every node holds the artifact, or cannot get further."""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

import gevent

from sparkfleet.artifacts.origin import Origin
from sparkfleet.artifacts.progress import Meter, amount, count_files
from sparkfleet.artifacts.swarm import Kind, Move, Routes, Swarm
from sparkfleet.release.agent import Node, Unreachable, each
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.transfer import copies, peers, pool, staging
from sparkfleet_runtime.node.transfer.manifest import sizes

_TRIES = 3
_RESUME = "What has arrived is kept, and the next run resumes from there."


class Spread:
    def __init__(
        self, origin: Origin, nodes: Sequence[Node], routes: Routes, say: Callable[[str], None]
    ) -> None:
        self._origin, self._say = origin, say
        self._nodes = {node.name: node for node in nodes}
        entry = origin.entry.name if origin.entry else None
        self._swarm = Swarm(list(self._nodes), sizes(origin.files), routes, entry)
        self._password = secrets.token_hex(32)
        self._places: dict[str, dict[str, list[str]]] = {}
        self._ports: dict[str, dict[str, int]] = {}
        self._partial: dict[str, dict[str, int]] = {name: {} for name in self._nodes}
        self._setbacks = Counter[tuple[str, str]]()
        self._failures: dict[str, str] = {}  # why a node stopped
        self._cuts: dict[str, str] = {}  # the last link that a node lost

    def run(self) -> None:
        """Nodes that can finish do so, whatever happens to the others."""
        try:
            each(self._nodes.values(), self._open)
            self._move_all()
        finally:
            each(self._nodes.values(), _close)
        whole = [node for name, node in self._nodes.items() if not self._swarm.lacking(name)]
        if whole := [node for node in whole if node.name not in self._failures]:
            each(whole, lambda node: node.call(staging.assemble, self._origin.files))
            self._origin.accept(whole)
            each(whole, lambda node: node.call(staging.seal, self._origin.files))
        if len(whole) < len(self._nodes):
            raise SparkfleetError("\n".join([*self._explain(), _RESUME]))

    def _open(self, node: Node) -> None:
        holdings = node.call(staging.begin, self._origin.files, self._origin.folders(node))
        self._places[node.name] = holdings["places"]
        self._swarm.held[node.name].update(holdings["held"])
        self._swarm.nearby[node.name].update(holdings["places"])
        self._partial[node.name] = holdings["partial"]
        outward = {to: route for (sender, to), route in self._swarm.routes.items() if sender == node.name}
        addresses = sorted({address for route in outward.values() for address in route})
        self._ports[node.name] = node.call(peers.serve, addresses, self._password)
        for to, route in outward.items():
            for address in set(route) - self._ports[node.name].keys():
                self._cut(node.name, to, address, "the address is not up")

    def _move_all(self) -> None:
        meter = Meter(self._lacking())
        watchers = [gevent.spawn(self._watch, node) for node in self._nodes.values()]
        jobs: list[gevent.Greenlet[..., None]] = []
        try:
            while jobs := jobs + [gevent.spawn(self._move, move) for move in self._swarm.start()]:
                for job in gevent.joinall(jobs, timeout=1, count=1, raise_error=True):
                    jobs.remove(job)
                if line := meter.line(self._lacking()):
                    self._say(f"    {line}")
        finally:
            gevent.killall([*jobs, *watchers])

    def _watch(self, node: Node) -> None:
        with suppress(SparkfleetError):
            while True:
                gevent.sleep(1)
                self._partial[node.name] = node.call(peers.heartbeat)["partial"]

    def _move(self, move: Move) -> None:
        verified: list[str] = []
        try:
            receipt, address = self._attempt(move)
            verified = receipt["good"]
            if move.kind is not Kind.ADOPT:
                self._judge(move, receipt, address)
        except (SparkfleetError, OSError) as error:
            self._swarm.failed.add(move.node)
            gone = isinstance(error, Unreachable)
            self._failures.setdefault(move.node, (not gone and self._shortfall(move.node)) or str(error))
        self._swarm.end(move, verified)

    def _attempt(self, move: Move) -> tuple[pool.Receipt, str]:
        node = self._nodes[move.node]
        if move.kind is Kind.ADOPT:
            return node.call(copies.adopt, {key: self._places[node.name][key] for key in move.sizes}), ""
        if move.kind is Kind.ENTER:
            return self._origin.fetch(move.sizes), ""
        if not (route := self._swarm.routes[move.sender, move.node]):
            return pool.Receipt(good=[], bad=[], error=None, advanced=False), ""
        route.append(address := route.pop(0))  # streams take turns on a socket's twin interfaces
        return node.call(
            peers.pull, address, self._ports[move.sender][address], self._password, move.sizes
        ), address

    def _judge(self, move: Move, receipt: pool.Receipt, address: str) -> None:
        for digest in receipt["bad"]:
            self._mismatch(move, digest)
        if not (error := receipt["error"]):
            return
        if self._shortfall(move.node) or "No space left" in error or "(28)" in error:
            raise SparkfleetError(f"{move.node}: {error}. Free some space there.")
        if receipt["advanced"]:
            return
        if move.kind is Kind.PULL:
            self._cut(move.sender, move.node, address, error)
        elif (tries := self._setback(move.node, f"stall {min(move.sizes)}")) < _TRIES:
            gevent.sleep(tries)
        else:
            raise SparkfleetError(f"{move.node}: {error}.")

    def _mismatch(self, move: Move, digest: str) -> None:
        """Once may be the link's fault, or that of a part left by an earlier run."""
        if self._setback(f"{move.sender} to {move.node}", digest) < 2:
            return
        path = self._origin.paths()[digest]
        if move.kind is Kind.ENTER or self._setback(move.node, digest) == _TRIES:
            raise SparkfleetError(
                self._wrong(digest)
                if move.kind is Kind.ENTER
                else f"{move.node}: {path} keeps arriving damaged. Check its memory and disk."
            )
        self._say(f"    {move.sender}: its copy of {path} is damaged, and will be replaced")
        self._swarm.held[move.sender].discard(digest)

    def _setback(self, who: str, what: str) -> int:
        self._setbacks[who, what] += 1
        return self._setbacks[who, what]

    def _cut(self, sender: str, to: str, address: str, cause: str) -> None:
        if address in (route := self._swarm.routes[sender, to]):
            route.remove(address)
            self._cuts[to] = f"cannot fetch from {sender} at {address} ({cause})"
            self._say(f"    {to}: {self._cuts[to]}")

    def _lacking(self) -> dict[str, int]:
        return {
            name: sum(self._swarm.sizes[key] - partial.get(key, 0) for key in self._swarm.lacking(name))
            for name, partial in self._partial.items()
        }

    def _shortfall(self, name: str) -> str | None:
        try:
            status = self._nodes[name].call(pool.status)
        except SparkfleetError:
            return None
        self._partial[name] = status["partial"]
        needed, free = self._lacking()[name], status["free"]
        if free >= min(needed, 64 << 20):
            return None
        return (
            f"{name}: the disk under {self._nodes[name].layout.root} is full. The artifact needs "
            f"{amount(needed)} more and {amount(free)} is free: {amount(needed - free)} short."
        )

    def _wrong(self, digest: str) -> str:
        return (
            f"{self._origin.paths()[digest]} of {self._origin.name} does not have its listed sha256, "
            f"{digest}. It is damaged, or changed during the run. Download it again."
        )

    def _explain(self) -> list[str]:
        lines = list(self._failures.values())
        lacking = self._lacking()
        for name in self._nodes:
            if missing := self._swarm.lacking(name):
                cut = f": it {self._cuts[name]}. Check the cable and firewall" if name in self._cuts else ""
                lines.append(
                    f"{name} still lacks {amount(lacking[name])} in {count_files(len(missing))}{cut}."
                )
        nowhere = self._swarm.sizes.keys() - set().union(*self._swarm.held.values())
        return lines if self._failures else [*map(self._wrong, sorted(nowhere)), *lines]


def _close(node: Node) -> None:
    with suppress(Unreachable):
        node.call(peers.close)
