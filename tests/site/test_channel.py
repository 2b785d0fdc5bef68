"""The start of the agent, with this machine's own Python in the place of a node's."""

import subprocess
import sys
from importlib.util import MAGIC_NUMBER
from types import SimpleNamespace

import pytest

from sparkfleet.remote import login
from sparkfleet.remote.channel import Unreachable
from tests.site import agent_start
from tests.site.interpreters import node_python

BETA = bytes([MAGIC_NUMBER[0] ^ 1]) + MAGIC_NUMBER[1:]


@pytest.mark.parametrize(("magic", "suffix"), [(MAGIC_NUMBER, ".pyc"), (BETA, ".py")], ids=["same", "beta"])
def test_bytecode_goes_only_to_a_python_that_reads_it(magic, suffix):
    done = subprocess.run(
        [sys.executable, "-P", agent_start.__file__, node_python(), magic.hex()],
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith(f"/sparkfleet_runtime/__init__{suffix}\n"), done.stderr


def test_a_mac_is_not_taken_for_a_spark(monkeypatch):
    monkeypatch.setattr(login, "sys", SimpleNamespace(platform="darwin"))
    with pytest.raises(Unreachable, match="does not run Linux"):
        login._local_command()
