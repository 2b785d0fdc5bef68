"""The user's shell text, in a real bash."""

import os
import tempfile
from pathlib import Path

import pytest

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.serving import user_command
from tests.sandbox.lab import wait_until

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a command as nobody")


@pytest.fixture
def out():
    """A file that anybody can write."""
    with tempfile.NamedTemporaryFile(dir="/tmp") as file:
        os.chmod(file.name, 0o666)
        yield Path(file.name)


@as_root
def test_it_runs_as_nobody_with_its_text_on_no_command_line(out, monkeypatch):
    monkeypatch.setenv("OF_THE_CALLER", "1")
    lines = ["cat", "id -un", 'echo "$REASON$OF_THE_CALLER"', "xargs -0 < /proc/$$/cmdline # a comment"]
    # A folder such as /tmp may keep others from creating a file, and so from `>>` too.
    user_command.run("(\n" + "\n".join(lines) + f"\n) | dd of={out} conv=nocreat", {"REASON": "$(id) 'x"})
    assert out.read_text() == "nobody\n$(id) 'x\n/bin/bash -s\n"


@as_root
def test_a_failure_repeats_nothing_of_it(capfd):
    with pytest.raises(
        SparkfleetError, match=r"^it exited with status 127, as when a program is not installed$"
    ):
        user_command.run("echo the-token; the-token", {})
    assert capfd.readouterr() == ("", "")


@as_root
def test_one_that_hangs_is_killed_with_its_children():
    mark = f"7{os.getpid()}.25"

    def sleepers():
        return [path for path in Path("/proc").glob("[0-9]*/cmdline") if mark in (files.read(path) or "")]

    with pytest.raises(SparkfleetError, match=r"killed after 0\.3 s"):
        user_command.run(f"trap '' TERM; sleep {mark} & sleep {mark}", {}, limit=0.3)
    wait_until(lambda: not sleepers())


@pytest.mark.parametrize(
    ("command", "is_valid"),
    [("true # a comment", True), ("cat <<END\ntext\nEND", True), ("echo 'open", False), ("if true", False)],
)
def test_its_syntax_is_checked(command, is_valid):
    assert user_command.is_valid(command) is is_valid
