"""What a node makes of the programs' answers on a GPU, and what it remembers."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from sparkfleet.checks.trial import Trial
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.builds import stamps
from sparkfleet_runtime.node.checks import probes, unit
from sparkfleet_runtime.node.fabric import environment
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving.launch import local_environment
from tests.plugin.launches import gb10_launch, gb10_run

FUSED = {"state": "passed", "text": "fused is right", "backend": "fused"}


@pytest.fixture
def layout(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "for_rank", lambda *_: {})
    layout = Layout(tmp_path)
    layout.cache.mkdir()
    script = f"#!{sys.executable}\n{Path(__file__).with_name('standins.py').read_text()}"
    files.write(layout.release("release") / "venv/bin/python", script, 0o755)
    return layout


def probe(check, layout, faults, reserve=0, **settings):
    (layout.cache / "faults").write_text(faults)
    launch = gb10_launch(**settings) | {"addresses": ["127.0.0.1"], "master_port": 0}
    return check(layout, {"launch": launch, "rank": 0, "reserve": reserve})


def told(layout, launch):
    return local_environment(layout, launch)["SPARKFLEET_BACKEND"]


def test_auto_never_settles_for_the_reference_on_a_gpu(layout):
    assert probe(probes.backend, layout, "fused")["backend"] == "exllamav3"
    with pytest.raises(SparkfleetError, match="only the reference passed"):
        probe(probes.backend, layout, "fused exllamav3 linear")
    assert probe(probes.backend, layout, "", backend="reference")["backend"] == "reference"


@pytest.mark.parametrize(
    ("hosts", "stages", "flags"), [(4, 1, []), (2, 1, ["--tp-size=2"]), (3, 3, ["--tp-size=1"])]
)
def test_the_backend_is_checked_at_the_launchs_tensor_size(layout, hosts, stages, flags):
    launch = gb10_launch() | {"addresses": ["127.0.0.1"] * hosts, "pipeline": stages}
    probes.backend(layout, {"launch": launch, "rank": 0, "reserve": 0})
    words = json.loads((layout.cache / "runs").read_text())["argv"]
    assert [word for word in words if word.startswith("--tp-size")] == flags


def test_a_named_backend_has_no_fallback(layout):
    with pytest.raises(SparkfleetError, match="fused is wrong"):
        probe(probes.backend, layout, "fused", backend="fused")


@pytest.mark.parametrize(("fault", "cause"), [("tcp", "did not use RDMA"), ("sum", "came out wrong")])
def test_the_all_reduce_must_be_right_and_over_rdma(layout, fault, cause):
    with pytest.raises(SparkfleetError, match=cause):
        probe(probes.all_reduce, layout, fault)


def test_the_all_reduce_says_how_it_went(layout):
    assert probe(probes.all_reduce, layout, "")["text"].endswith("150.0 Gb/s in bulk")
    assert probe(probes.all_reduce, layout, "tcp", skip_checks=["rdma"])["text"].startswith("over TCP")
    assert "SLOW" in probe(probes.all_reduce, layout, "slow")["text"]
    assert "SLOW" not in probe(probes.all_reduce, layout, "slow", reserve=1)["text"]


def test_fused_is_taken_only_where_it_passed_under_this_driver(layout, monkeypatch):
    launch = gb10_launch()
    assert told(layout, launch) == "exllamav3"
    stamps.record(layout, launch, "backend", FUSED)
    assert told(layout, launch) == "fused"
    assert told(layout, launch | {"release": "another"}) == "exllamav3"
    assert told(layout, gb10_launch(backend="linear")) == "linear"
    read = files.read
    monkeypatch.setattr(files, "read", lambda path: "590.1" if "nvidia" in str(path) else read(path))
    assert told(layout, launch) == "exllamav3"


@pytest.mark.parametrize(
    ("change", "stale"),
    [
        ({"artifact": "other", "api_port": 1, "served_name": "other"}, []),
        ({"args": ["--enforce-eager"]}, ["engine"]),
        ({"ring": True}, ["all-reduce", "engine"]),
        ({"nccl": "/opt/libnccl.so"}, ["all-reduce", "engine"]),
        ({"addresses": ["a", "b", "c", "d"]}, ["all-reduce", "engine"]),
        ({"addresses": ["a", "b"]}, ["backend", "all-reduce", "engine"]),
        ({"pipeline": 2}, ["backend", "all-reduce", "engine"]),
        ({"backend": "linear"}, ["backend", "engine"]),
        ({"env": {"TOKEN": "hunter2"}}, ["flags", "backend", "all-reduce", "engine"]),
    ],
)
def test_a_stamp_stands_until_what_it_depends_on_changes(layout, change, stale):
    before, after = gb10_launch(), gb10_launch() | change
    for check in stamps.CHECKS:
        stamps.record(layout, before, check, FUSED)
    assert [check for check in stamps.CHECKS if not stamps.find(layout, after, check)] == stale
    for check in stale:
        stamps.record(layout, after, check, FUSED)
    assert all(stamps.find(layout, before, check) for check in stamps.CHECKS)
    assert "hunter2" not in (layout.release("release") / "checks.json").read_text()


def test_damaged_stamps_count_as_none_and_newer_ones_are_refused(layout):
    path = layout.release("release") / "checks.json"
    for text in ("", "[]", '{"format": 1, "passed": {"a": 3}}', "[" * 100_000):
        path.write_text(text)
        assert stamps.find(layout, gb10_launch(), "backend") is None
    path.write_text('{"format": 2}')
    with pytest.raises(SparkfleetError, match="Upgrade sparkfleet"):
        stamps.find(layout, gb10_launch(), "backend")


def test_a_rank_gets_the_tuning_that_its_own_check_found(layout):
    for launch in (gb10_launch(), gb10_launch(backend="fused")):
        assert "SPARKFLEET_TUNING" not in local_environment(layout, launch)
        stamps.record(layout, launch, "backend", probe(probes.backend, layout, "", backend=launch["backend"]))
        assert local_environment(layout, launch)["SPARKFLEET_TUNING"] == f"for {socket.gethostname()}"
    stamps.record(layout, gb10_launch(), "backend", probe(probes.backend, layout, "fused"))
    assert "SPARKFLEET_TUNING" not in local_environment(layout, gb10_launch())


@pytest.mark.slow
def test_the_real_all_reduce_sums_over_ranks():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    command = [sys.executable, "-m", "sparkfleet_runtime.all_reduce", "cpu", "127.0.0.1", port]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank, "2"], stdout=subprocess.PIPE, env=env) for rank in "01"]
    for rank in ranks:
        assert json.loads(rank.communicate()[0].splitlines()[-1])["correct"] is True


class Passing:
    """A node on which the backend check ends at once, with `backend`."""

    def __init__(self, rank, backend, layout):
        self.name, self.rank, self.settings, self.layout = f"spark-{rank + 1}", rank, Settings(), layout
        self.answers = {unit.free_ports: {}, unit.outcome: FUSED | {"backend": backend}}

    def call(self, function, *args):
        on_the_unit = function.__module__ == unit.__name__ and function is not unit.record_pass
        return self.answers.get(function) if on_the_unit else function(self.layout, *args)


@pytest.mark.parametrize("odd", ["exllamav3", "linear"])
def test_nodes_may_differ_in_backend_but_not_about_cuda_graphs(tmp_path, odd):
    nodes = [Passing(rank, odd if rank == 2 else "fused", Layout(tmp_path / str(rank))) for rank in range(4)]
    run = gb10_run(nodes)
    trial = Trial(run, run.clusters[0])
    if odd == "linear":
        with pytest.raises(SparkfleetError, match=r"spark-3: unlike the others.* set sparkfleet_backend"):
            trial.perform("backend", nodes)
        assert list(tmp_path.rglob("checks.json")) == []
    else:
        trial.perform("backend", nodes)
        assert [told(node.layout, gb10_launch()) for node in nodes] == ["fused", "fused", odd, "fused"]
