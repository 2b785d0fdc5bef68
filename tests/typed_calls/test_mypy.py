"""mypy sees through `Node.call` and `Node.action`, to the arguments and to the result."""

import re
import subprocess
import sys

import pytest

from tests.sandbox.lab import PROJECT

SNIPPET = """\
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.builds import releases
from sparkfleet_runtime.node.system import ports


def use(node: Node) -> int:
    node.call(ports.taken, ["8000"])  # list-item
    node.call(ports.taken, (8000, 8001))  # arg-type
    node.call(releases.inspect)  # call-arg
    node.action(releases.inspect, 7)  # arg-type
    node.call(releases.inspect, "id")["drifted"]  # misc
    node.action(releases.inspect, "id")()["complete"].upper()  # attr-defined
    return node.call(ports.taken, [8000])[0]["port"]
"""


@pytest.mark.slow
def test_a_wrong_argument_and_a_wrong_use_of_a_result_are_errors(tmp_path):
    (tmp_path / "snippet.py").write_text(SNIPPET)
    # In the project's folder, mypy has the project's settings and the cache that `make lint` filled.
    command = [sys.executable, "-m", "mypy", "--no-color-output", tmp_path / "snippet.py"]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    found = re.findall(r"snippet\.py:(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.MULTILINE)

    lines = enumerate(SNIPPET.splitlines(), start=1)
    marked = [(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line]
    assert found == marked, done.stdout + done.stderr
