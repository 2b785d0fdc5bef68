"""The parts of the background build that need no unit. test_role.py runs it whole."""

import json
import os
import subprocess
import time

import pytest

from sparkfleet_runtime.node import lock
from sparkfleet_runtime.node.builds import releases, store
from sparkfleet_runtime.node.fusions_build import progress, room
from sparkfleet_runtime.node.layout import Layout


def test_pruning_spares_what_a_build_has_reserved_until_it_ends(tmp_path):
    layout = Layout(tmp_path)
    for key in ("source", "other"):
        (store.folder(layout) / key).mkdir(parents=True)
        (store.folder(layout) / key / "tree.tar.gz").touch()
    store.reserve(layout, ["source", "not-compiled-yet"])
    releases.prune(layout, [])
    assert store.keys(layout) == ["source"]
    store.reserve(layout, [])
    releases.prune(layout, [])
    assert store.keys(layout) == []


@pytest.mark.parametrize(
    ("printed", "count"),
    [
        ("downloading and extracting LLVM\n", None),
        ("[1/30] Building a.o\n[2/30] Building b.o\nb.cc:7: warning: unused x[4/2]\n", "2/30"),
        ("[ 45%] Built target a\n", "45%"),
    ],
)
def test_the_count_is_the_last_steps_own(tmp_path, printed, count):
    earlier = "== 2026-01-02 03:04:05 Building triton with 4 jobs\n[9/40] Building z.o\n"
    (tmp_path / "log").write_text(f"{earlier}== 2026-01-02 03:09:00 Building triton with 2 jobs\n{printed}")
    title, lines = progress.last_step(tmp_path / "log")
    assert (title, progress.last_count(lines)) == ("Building triton with 2 jobs", count)


def test_a_deploy_that_has_ended_or_lost_its_controller_is_not_waited_for(tmp_path, monkeypatch):
    path = tmp_path / "deploy.lock"
    monkeypatch.setattr(room.lock, "PATH", path)
    assert not room.is_deploying()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as agent:
        path.write_text(json.dumps({"pid": agent.pid}))
        assert room.is_deploying()
        silent_since = time.time() - lock.STALE_SECONDS - 1
        os.utime(path, (silent_since, silent_since))
        assert not room.is_deploying()
    path.touch()
    assert not room.is_deploying()


def test_a_build_gives_way_once_to_a_deploy_that_began_and_ended_between_two_looks(tmp_path, monkeypatch):
    path = tmp_path / "deploy.lock"
    monkeypatch.setattr(room.lock, "PATH", path)
    monkeypatch.setattr(room.report, "load", lambda _: {"pid": None})
    monkeypatch.setattr(room, "_LEAST_DISK", 0)
    layout = Layout(tmp_path)
    for _ in ("first since the boot", "second"):
        before = room.neighbours()
        assert not room.must_give_way(layout, before)
        with subprocess.Popen(["true"]) as agent:
            path.write_text(json.dumps({"pid": agent.pid}))
        assert not room.is_deploying()
        assert room.must_give_way(layout, before)
