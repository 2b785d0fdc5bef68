"""Plans a model for Sparks that answer from data, and models of a real size that take no disk."""

import json
import shutil

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release.plan import Note, Run
from sparkfleet.site.engine_flags import last_value
from sparkfleet.site.settings import Settings
from sparkfleet.site.stack import find_stack, load_stack
from tests.artifact.plain import CONFIG, write_huge
from tests.sandbox.lab import PROJECT
from tests.spark.planning import Described, Plan

GIB = 1 << 30
SPARK = int(121.69 * GIB)
# As labs' copies of the stack `gb10` have them.
USUAL_LINES = """\
    "--gpu-memory-utilization", "0.75",
    "--kv-cache-memory-bytes", "16G",
"""


class Sized(Plan):
    def __init__(self, answer, hosts, stack=None, **settings):
        nodes = [Described(rank, Settings(**settings), answer) for rank in range(hosts)]
        members = {node.name: node.settings for node in nodes}
        self.cluster = Cluster("lab", stack or find_stack("gb10"), members, nodes)
        self.run = Run([self.cluster], dry=True)

    def flag(self, name):
        return last_value(self.launch["args"], name)


def notes(planned):
    return "\n".join(note.text for note in planned.items(Note))


def stack_with(folder, lines):
    """A lab's copy of the stack `gb10`, with these lines first in its arguments."""
    stacks = shutil.copytree(PROJECT / "inventories/stacks", folder / "stacks")
    text = (stacks / "gb10.toml").read_text()
    (stacks / "gb10.toml").write_text(text.replace("args = [\n", f"args = [\n{lines}"))
    return load_stack(stacks / "gb10.toml")


def write_sized(folder, gibibytes, **config):
    write_huge(folder, int(gibibytes * GIB))
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    return folder
