"""The start of the agent, with this machine's own Python in the place of a node's."""

import os
import subprocess
import sys
from importlib.util import MAGIC_NUMBER
from types import SimpleNamespace

import pytest

from sparkfleet.remote import login
from sparkfleet.remote.channel import Unreachable

CONTROLLER = """
import importlib.util, sys
importlib.util.MAGIC_NUMBER = bytes.fromhex(sys.argv[1])
from sparkfleet.remote.channel import AGENT, Channel

# The code arrives first, and the function then says which file it came from.
report = "import sparkfleet_runtime as r; sys.modules[__name__].origin = lambda layout: r.__file__; serve()"
options = AGENT[AGENT.index("/usr/bin/python3") + 1 :]
options[-1] = options[-1].removesuffix("serve()") + report
channel = Channel([sys.executable, *options], None, print, lambda: None)
print(channel.call(module="__main__", function="origin", root="/", args=[], kwargs={}))
"""
BETA = bytes([MAGIC_NUMBER[0] ^ 1]) + MAGIC_NUMBER[1:]


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="this Python could not be a node's")
@pytest.mark.parametrize(("magic", "suffix"), [(MAGIC_NUMBER, ".pyc"), (BETA, ".py")], ids=["same", "beta"])
def test_bytecode_goes_only_to_a_python_that_reads_it(magic, suffix):
    done = subprocess.run([sys.executable, "-c", CONTROLLER, magic.hex()], capture_output=True, text=True)
    assert done.stdout.endswith(f"/sparkfleet_runtime/__init__{suffix}\n"), done.stderr


def test_a_mac_is_not_taken_for_a_spark(monkeypatch):
    monkeypatch.setattr(login, "sys", SimpleNamespace(platform="darwin"))
    with pytest.raises(Unreachable, match="does not run Linux"):
        login._local_command()
