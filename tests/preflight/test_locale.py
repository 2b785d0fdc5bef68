"""A login may bring a locale that the node lacks."""

import os
import subprocess
import sys

from sparkfleet_runtime.node import process, wire

FORWARDED = {"LANG": "en_US.UTF-8", "LC_TIME": "xx_XX.UTF-8", "LANGUAGE": "de"}
# Fails where any part of the locale is missing.
SET_LOCALE = "import locale; print(locale.setlocale(locale.LC_ALL, ''))"
AGENT = f"""
import subprocess, sys
from sparkfleet_runtime.node.agent import serve

def child(layout):
    return subprocess.run([sys.executable, "-c", {SET_LOCALE!r}], capture_output=True, text=True).stdout

serve()
"""


def test_programs_get_a_locale_that_every_node_has(monkeypatch):
    for name, value in FORWARDED.items():
        monkeypatch.setenv(name, value)
    assert process.run([sys.executable, "-c", SET_LOCALE]).stdout == "C.UTF-8\n"


def test_so_do_those_that_inherit_the_agents_environment():
    env = os.environ | FORWARDED | {"LC_ALL": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # The agent ends its whole process group.
    with subprocess.Popen([sys.executable, "-c", AGENT], env=env, start_new_session=True, **pipes) as agent:
        agent.stdin.write(
            wire.encode(
                {"id": 1, "module": "__main__", "function": "child", "root": "/", "args": [], "kwargs": {}}
            )
        )
        agent.stdin.flush()
        reply = next(filter(None, map(wire.decode, agent.stdout)))
    assert reply["result"] == "C.UTF-8\n"
