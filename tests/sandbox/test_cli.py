"""`sparkfleet sandbox`, as a user types it."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from sparkfleet.__main__ import main
from sparkfleet.sandbox import access, cgroups, machine, network
from sparkfleet.sandbox.image import Image
from sparkfleet.sandbox.instance import Sandbox
from tests.sandbox.lab import wait_until

COMMAND = [sys.executable, "-m", "sparkfleet", "sandbox"]
REACH_SPARK_2 = """python3 -c 'import socket; socket.create_connection(("10.78.0.12", 22), 5)'"""


@pytest.fixture
def sandbox(monkeypatch):
    monkeypatch.setenv("SPARKFLEET_SANDBOX", f"test-{os.getpid()}-cli")
    monkeypatch.setenv("SPARKFLEET_SANDBOX_MEMORY", "2")
    monkeypatch.delenv("ANSIBLE_INVENTORY", raising=False)
    yield Sandbox()
    Sandbox().down()


def call(*args, **env):
    return subprocess.run([*COMMAND, *args], env=os.environ | env, capture_output=True, text=True)


def traces(sandbox):
    paths = [sandbox.folder, *cgroups.folders(sandbox.hub), *network.NAMESPACES.glob(f"{sandbox.hub}*")]
    mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if sandbox.name in line]
    return [path for path in paths if path.exists()] + mounts


def alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def process_groups(processes, name):
    groups = set()
    for process in processes:
        with suppress(OSError):
            if Path(f"/proc/{process}/comm").read_text().strip() == name:
                groups.add(os.getpgid(process))
    return groups


@pytest.mark.sandbox
def test_up_run_down(sandbox):
    assert "sparkfleet sandbox up" in call("run", "--", "true").stderr
    assert call("up", "--bare").returncode == 0
    assert call("run", "--", "ssh", "spark-3", "touch kept; hostname; exit 7").returncode == 7

    show = ("run", "--", "printenv", "ANSIBLE_INVENTORY")
    inventory = yaml.safe_load(Path(call(*show).stdout.strip()).read_text())
    assert inventory["sparks"]["hosts"]["spark-4"] == {"ansible_host": "10.77.0.14"}
    assert call(*show, ANSIBLE_INVENTORY="mine.ini").stdout == "mine.ini\n"
    ping = call("run", "--", "ansible", "spark-2", "-m", "ping", ANSIBLE_SSH_ARGS="-oControlMaster=no")
    assert '"ping": "pong"' in ping.stdout, ping.stderr
    assert call("run", "--", "no-such-program").returncode == 2

    sandbox.hosts[2].power_off()
    assert call("up", "--bare").returncode == 0
    assert call("run", "--", "ssh", "spark-3", "ls").stdout == "kept\n"

    processes = cgroups.processes(sandbox.hub)
    assert len(processes) > 4
    assert traces(sandbox)
    assert call("down").returncode == 0
    assert traces(sandbox) == []
    assert not any(map(alive, processes))
    assert call("down").returncode == 0


@pytest.mark.sandbox
def test_a_sandbox_grows_and_shrinks_around_the_hosts_that_stay(sandbox, tmp_path):
    def listed():
        return list(yaml.safe_load(sandbox.inventory.read_text())["sparks"]["hosts"])

    def ssh(host, command):
        done = call("run", "--", "ssh", host, command)
        assert done.returncode == 0, done.stderr
        return done.stdout

    sandbox.ensure_up(1, model=tmp_path)
    ssh("spark-1", "touch kept")
    first = sandbox.hosts[0].init_process()

    refused = call("up", "--bare", "--hosts", "3", SPARKFLEET_SANDBOX_MEMORY="999999")
    assert (refused.returncode, "needs 999999 GiB" in refused.stderr) == (1, True)
    assert len(sandbox.hosts) == 1

    assert call("up", "--bare", "--hosts", "3", SPARKFLEET_SANDBOX_MEMORY="3").returncode == 0
    assert cgroups.cap_of(sandbox.hub).memory == 3 << 30
    assert call("up", "--bare").returncode == 0
    assert listed() == ["spark-1", "spark-2", "spark-3"]
    ssh("spark-2", "touch lost")
    ssh("spark-1", REACH_SPARK_2)

    assert "Deleting spark-3" in call("up", "--bare", "--hosts", "1").stderr
    assert listed() == ["spark-1"]
    assert len(list(network.NAMESPACES.glob(f"{sandbox.hub}.*"))) == 1

    assert call("up", "--bare", "--hosts", "2").returncode == 0
    ssh("spark-1", REACH_SPARK_2)
    assert (ssh("spark-1", "ls"), ssh("spark-2", "ls")) == ("kept\n", "")
    assert sandbox.hosts[0].init_process() == first
    assert access.model_in(sandbox.inventory) == str(tmp_path)


@pytest.mark.sandbox
def test_growth_that_was_cut_short_is_finished_by_the_next_up(sandbox, monkeypatch):
    sandbox.ensure_up(1)
    connect = network.connect

    def connect_and_die(*args):
        connect(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(network, "connect", connect_and_die)
    with pytest.raises(KeyboardInterrupt):
        sandbox.ensure_up(3)
    assert sandbox.size == 1
    again = call("up", "--bare", "--hosts", "3")
    assert again.returncode == 0, again.stderr
    assert call("run", "--", "ssh", "spark-3", REACH_SPARK_2).returncode == 0


@pytest.mark.sandbox
@pytest.mark.parametrize("stage", ["spark-2", "spark-1/boot.log", "spark-4/boot.log"])
def test_down_clears_up_after_a_killed_up(sandbox, stage):
    machine.install_tools()
    Image().build()
    with subprocess.Popen([*COMMAND, "up", "--bare"]) as up:
        wait_until((sandbox.folder / stage).exists, timeout=300, interval=0.002)
        up.kill()
    assert call("down").returncode == 0
    assert traces(sandbox) == []


@pytest.mark.sandbox
def test_down_clears_up_after_a_killed_image_build(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path))
    monkeypatch.setenv("SPARKFLEET_SANDBOX_MEMORY", "2")
    with subprocess.Popen([*COMMAND, "up", "--bare"]) as up:
        wait_until(lambda: list(Image().folder.glob("partial-*/root/etc")), timeout=300)
        builders = cgroups.processes(Image().cgroup)
        cap = cgroups.cap_of(Image().cgroup)
        groups = process_groups(builders, "mmdebstrap")
        up.kill()
    assert cap
    assert groups
    assert os.getpgrp() not in groups
    assert call("down").returncode == 0
    assert list(Image().folder.iterdir()) == []
    assert not any(map(alive, builders))


@pytest.mark.parametrize("command", [["sandbox", "up", "--bare"], ["sandbox", "run", "true"], ["demo"]])
@pytest.mark.parametrize("lacking", ["Linux", "root"])
def test_a_machine_that_cannot_is_told_in_one_line(monkeypatch, tmp_path, command, lacking):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path))
    monkeypatch.setattr(
        machine, "sys", type("System", (), {"platform": "linux" if lacking == "root" else "darwin"})
    )
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(machine.shutil, "which", lambda name, path=None: None if name == "sudo" else name)
    result = CliRunner().invoke(main, command)
    assert result.exit_code == 1
    [line] = result.output.splitlines()
    assert f"needs {lacking}" in line


@pytest.mark.parametrize("name", ["../other", "two words", "a.b", "x" * 41])
def test_a_name_that_could_reach_another_sandbox_is_refused(name):
    result = CliRunner().invoke(main, ["sandbox", "up"], env={"SPARKFLEET_SANDBOX": name})
    assert result.exit_code == 2
    assert "SPARKFLEET_SANDBOX" in result.output
