"""Nodes whose agents run the real functions of `node.logs`, on journals that a test has written."""

import json
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from sparkfleet.logs.source import Source
from sparkfleet.remote import login
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.logs import journal
from tests.logs.story import journals
from tests.site import pretend_nodes


def answer(own, function, args, clock_error=0, root="/nowhere"):
    now = time.time() + clock_error
    clocks = {"boot": own.boot, "realtime": now, "monotonic": now}
    boots = dict.fromkeys(entry["_BOOT_ID"] for entry in own.entries)
    listing = SimpleNamespace(stdout="".join(f"0 {boot}\n" for boot in boots))
    with (
        patch.multiple(journal, _read=own.read, clocks=lambda layout: clocks),
        patch.object(journal.process, "run", return_value=listing),
    ):
        return getattr(journal, function)(Layout(Path(root)), *args)


def source(own, rank=0):
    def call(function, *args):
        return answer(own, function.__name__, args)

    node = SimpleNamespace(name=f"spark-{rank + 1}", rank=rank, settings=Settings(), call=call)
    found = Source("lab", node)
    found.offsets = {"boot": own.boot, "realtime": 0, "monotonic": 0}
    return found


def install(down=()):
    """For a lab's config.py. nodes.json holds the story, its start, and each host's clock's error."""
    pretend_nodes.install()
    pretend_nodes.DOWN.update(down)
    given = json.loads(Path("nodes.json").read_text())

    class Channel(login.open_channel):
        def call(self, module, function, root, args, kwargs):
            others = super().call(module, function, root, args, kwargs)
            if module != journal.__name__:
                return others
            rank = int(self._name.removeprefix("spark-")) - 1
            error = given["clock_errors"].get(self._name, 0)
            own = journals(given["story"], given["start"] + error)[rank]
            return answer(own, function, args, error, root)

    login.open_channel = Channel
