"""One node's journal, as lines."""

import time

from sparkfleet.logs.lines import Line
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.logs import journal
from sparkfleet_runtime.node.logs.journal import Batch, Clocks, Position, Unit

_READINGS = 5


class Source:
    offsets: Clocks

    def __init__(self, cluster: str, node: Node) -> None:
        self.cluster = cluster
        self.node = node
        self.position: Position | None = None  # up to which the journal has been read

    def compare_clocks(self) -> None:
        """The quickest of a few readings is off by half of its round trip at most."""
        readings = [self._read_clocks() for _ in range(_READINGS)]
        _, self.offsets = min(readings, key=lambda reading: reading[0])

    def before(
        self, units: list[Unit], cursor: str | None, since: float, most: int
    ) -> tuple[list[Line], bool]:
        """Returns the newest lines, and whether older ones were left out for their number."""
        batch = self.node.call(journal.before, self.offsets, units, cursor, since, most)
        return self._lines(batch), batch["is_cut"]

    def advance(self) -> tuple[list[Line], bool]:
        """Returns the lines after the position, and whether more are waiting."""
        assert self.position, "the recent lines come first"
        batch = self.node.call(journal.after, self.offsets, self.position)
        if batch["entries"]:
            last = batch["entries"][-1]
            self.position = Position(boot=last["boot"], cursor=last["cursor"])
        if not batch["is_cut"] and self.position["boot"] != self.offsets["boot"]:
            self.position = Position(boot=self.offsets["boot"], cursor=None)
        return self._lines(batch), batch["is_cut"]

    def end_of_boot(self, boot: str) -> float | None:
        return self.node.call(journal.end_of_boot, self.offsets, boot)

    def _read_clocks(self) -> tuple[float, Clocks]:
        asked = time.time()
        read = self.node.call(journal.clocks)
        round_trip = time.time() - asked
        now = asked + round_trip / 2
        offsets = Clocks(
            boot=read["boot"], realtime=now - read["realtime"], monotonic=now - read["monotonic"]
        )
        return round_trip, offsets

    def _lines(self, batch: Batch) -> list[Line]:
        return [
            Line(
                time=entry["time"],
                cluster=self.cluster,
                host=self.node.name,
                unit=entry["unit"],
                text=text,
                pid=entry["pid"],
                boot=entry["boot"],
                cursor=entry["cursor"],
            )
            for entry in batch["entries"]
            for text in entry["lines"]
        ]
