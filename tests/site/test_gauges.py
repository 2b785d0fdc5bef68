"""Progress, under a clock that the test moves."""

import io
import os
from types import SimpleNamespace

import gevent
import pytest
from gevent.event import Event

from sparkfleet import console
from sparkfleet.checks.stages import stage_in
from sparkfleet_runtime.node import gauge, process
from sparkfleet_runtime.node.builds import stages
from sparkfleet_runtime.node.builds.job import Job, Order
from sparkfleet_runtime.node.layout import Layout

MIB = 1 << 20


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000, monotonic=lambda: clock.now)
    for module in (console, gauge, stages):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(console, "_board", console._Board())
    return clock


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_tally_takes_its_rate_from_this_run_alone(clock):
    tally = gauge.Tally(1000 * MIB, done=400 * MIB)
    assert tally.text() == "400.0 MiB of 1000.0 MiB"
    clock.now += 10
    assert tally.at(500 * MIB) == "500.0 MiB of 1000.0 MiB, 10.0 MiB/s, about 50 s left"
    assert gauge.Tally(0).at(MIB) == "1.0 MiB so far"


def test_a_build_tells_its_downloads_and_then_its_steps(clock):
    stage = stages.Stage(pid=0)
    for line in (
        "Downloading numpy (16.0MiB)\n",
        "Downloading pygments (2.0MiB)\n",
        " Downloaded pygments\n",
    ):
        stage.read(line)
    clock.now += 2
    assert stage.text() == "1 of 2 downloads, 2.0 MiB of 18.0 MiB; awaiting numpy"
    stage.read(" Downloaded numpy\n")
    stage.count("1/101")
    clock.now += 600
    stage.count("21/101")
    assert stage.text() == "21 of 101 steps, about 40 min left"
    stage.count("101/101")
    stage.read("linking\n")
    assert stage.text() == "10 min; linking"


def test_a_job_sends_its_compilers_count_while_that_is_silent(tmp_path, monkeypatch):
    seen = tmp_path / "seen"
    monkeypatch.setattr(gauge, "_SECONDS", 0.01)
    expected = f"Compiling: 3 of 9 steps{gauge.END}"
    monkeypatch.setattr(process, "listeners", [lambda text: text == expected and seen.touch()])
    monkeypatch.setattr(os, "umask", lambda mask: 0)
    job = Job(
        Layout(tmp_path), Order(folder="releases/a", anew=False, python="3", uv="0", no_index=True, env={})
    )
    script = 'echo "[3/9] nvcc a.cu"; until test -e "$0"; do sleep 0.01; done'
    job.run("Compiling", ["timeout", "120", "sh", "-c", script, seen])
    assert seen.exists()


def test_an_hour_fills_no_log_and_ends_with_no_long_silence(clock, capsys):
    for second in range(1, 3601):
        clock.now += 1
        console.say(f"    [n1] Compiling: {second} of 3600 steps{gauge.END}")
        console._board.show("Release", second)
    said = capsys.readouterr().out
    seconds = [int(line.split()[2]) for line in said.splitlines()]
    assert seconds[:3] == [1, 5, 9] and seconds[-1] > 3540
    assert len(seconds) < 80
    assert "\r" not in said and "\x1b" not in said


def test_a_step_whose_gauge_has_ended_still_shows_life(clock, capsys):
    console.say(f"    [n1] Compiling: 1 of 2 steps{gauge.END}")
    clock.now += 8
    console._board.show("Release", 8)
    assert capsys.readouterr().out == "    Release: still working, 8 s\n"


def test_a_terminal_has_its_gauges_redrawn_and_erased_before_other_text(clock, monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr("sys.stdout", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    for host in ("n1", "n2"):
        console.say(f"    [{host}] Sending: 1 B of 2 B{gauge.END}")
    console._board.show("Release", 1)
    console.say("    [n1] Complete")
    console._board.show("Release", 2)
    assert terminal.getvalue() == (
        "    [n1] Sending: 1 B of 2 B\n    [n2] Sending: 1 B of 2 B\n\x1b[2A"
        "\x1b[J    [n1] Complete\n"
        "    [n2] Sending: 1 B of 2 B\n\x1b[1A"
    )


def test_a_gauge_asks_only_while_its_block_runs(monkeypatch):
    monkeypatch.setattr(console, "_TICK_SECONDS", 0.001)
    asked = Event()
    with console.showing_progress("Release"):
        with console.gauge("Downloading", asked.set):
            assert asked.wait(120)
        # What it would look at, such as a file, may be closed by now.
        asked.clear()
        gevent.sleep(0.05)
    assert not asked.is_set()


def test_the_engines_stage_is_the_last_that_its_log_names():
    log = "INFO Loading model from scratch...\nINFO Model loading took 1.2 GiB\nINFO something else"
    assert stage_in(log) == "compiling and sizing the cache"
    assert stage_in("INFO something else") is None
