"""Caps, admission and clearing up. The tests make groups and folders, and start no host."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner

from sparkfleet.__main__ import main
from sparkfleet.sandbox import capacity, cgroups, kill_members, machine
from sparkfleet.sandbox.capacity import GIB, TASKS, Memory
from sparkfleet.sandbox.cgroups import Cap
from sparkfleet.sandbox.instance import Sandbox
from sparkfleet_runtime.errors import SparkfleetError

MIB = 1 << 20
LAYOUTS = {
    "v1": {
        "memory/tasks": "",
        "pids/tasks": "",
        "memory/{}/memory.limit_in_bytes": "9223372036854771712",
        "memory/{}/memory.memsw.limit_in_bytes": "9223372036854771712",
        "memory/{}/memory.stat": f"rss 0\ntotal_cache {4 * GIB}\ntotal_rss {2 * GIB}\ntotal_shmem {GIB}",
        "memory/{}/spark-1/cgroup.procs": "4711",
        "pids/{}/pids.max": "max",
    },
    "v2": {
        "cgroup.controllers": "cpu memory pids",
        "cgroup.subtree_control": "memory pids",
        "{}/memory.max": "max",
        "{}/memory.swap.max": "max",
        "{}/memory.stat": f"anon {2 * GIB}\nfile {4 * GIB}\nshmem {GIB}",
        "{}/spark-1/cgroup.procs": "4711",
        "{}/pids.max": "max",
    },
}
OTHER = "sparkfleet-my-lab-0a1b2c"


@pytest.fixture(params=LAYOUTS)
def tree(request, tmp_path, monkeypatch):
    """Plain files laid out as each version's, since a machine has only one. OTHER holds 3 GiB there."""
    for name, text in LAYOUTS[request.param].items():
        path = tmp_path / name.format(OTHER)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "sudo", machine.output)
    monkeypatch.setattr(capacity, "_available_memory", lambda: 20 * GIB)
    monkeypatch.setattr(capacity, "_task_limit", lambda: 32768)
    return tmp_path


@pytest.fixture
def new_group():
    made = []

    def name():
        made.append(f"sparkfleet-test-{os.getpid()}-group{len(made)}")
        return made[-1]

    yield name
    for group in made:
        cgroups.destroy(group)


def start_in(group, code):
    command = machine.as_root(*cgroups.inside(f"{group}/member", sys.executable, "-IS", "-uc", code))
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)


def test_a_cap_covers_memory_swap_and_tasks(tree):
    assert cgroups.running() == {}
    cgroups.create(OTHER, Cap(8 * GIB, 100))
    assert cgroups.running() == {OTHER: Cap(8 * GIB, 100)}
    [swap] = [path.read_text() for path in tree.rglob("memory.*sw*")]
    assert swap == ("0" if (tree / OTHER).exists() else str(8 * GIB))


def test_what_another_sandbox_may_yet_take_is_not_free(tree):
    assert capacity.fit(capacity.for_serving(4), {}) == Cap(14 * GIB, TASKS)
    assert capacity.fit(capacity.for_serving(4), {OTHER: Cap(12 * GIB, TASKS)}).memory == 10 * GIB
    with pytest.raises(
        SparkfleetError, match=r"can spare 6\.0.*SPARKFLEET_SANDBOX=my-lab sparkfleet sandbox down"
    ):
        capacity.fit(capacity.for_serving(4), {OTHER: Cap(16 * GIB, TASKS)})
    with pytest.raises(SparkfleetError, match="room for 8192 tasks"):
        capacity.fit(capacity.for_serving(4), {OTHER: Cap(4 * GIB, 3 * TASKS)})


def test_the_room_that_is_needed_follows_the_size(tree):
    others = {OTHER: Cap(16 * GIB, TASKS)}
    assert capacity.fit(capacity.for_serving(3), others).memory == 6 * GIB
    with pytest.raises(SparkfleetError, match="needs 13 GiB"):
        capacity.fit(capacity.for_serving(8), others)


@pytest.mark.parametrize(
    ("cap", "available", "hosts", "grown"),
    [(7, 20, 8, 22), (7, 11, 8, 13), (7, 10, 8, None), (14, 4, 5, 14), (16, 20, 4, 16)],
)
def test_a_sandbox_that_grows_counts_what_it_holds_and_loses_nothing(
    tree, monkeypatch, cap, available, hosts, grown
):
    monkeypatch.setattr(capacity, "_available_memory", lambda: available * GIB)
    cgroups.create(OTHER, Cap(cap * GIB, TASKS))
    if grown:
        capacity.grow(OTHER, capacity.for_serving(hosts))
    else:
        with pytest.raises(
            SparkfleetError, match=r"needs 13 GiB of memory, and this machine can spare 12\.0"
        ):
            capacity.grow(OTHER, capacity.for_serving(hosts))
    assert cgroups.cap_of(OTHER).memory == (grown or cap) * GIB


def test_a_containers_limit_counts_where_it_is_below_the_machines_memory(tree):
    is_v2 = (tree / OTHER).exists()
    if ("0::" if is_v2 else ":memory:") not in Path("/proc/self/cgroup").read_text():
        pytest.skip("this process is in no group of that version")
    (tree / ("memory.max" if is_v2 else "memory/memory.limit_in_bytes")).write_text(f"{10 * GIB}\n")
    assert capacity.fit(capacity.for_serving(4), {}).memory == 9 * GIB


def test_a_machine_that_cannot_cap_is_refused(tree):
    (tree / "memory/tasks").unlink(missing_ok=True)
    (tree / "cgroup.subtree_control").write_text("pids\n")
    with pytest.raises(SparkfleetError, match="needs the cgroup controller memory"):
        cgroups.create(OTHER, Cap(GIB, 100))


@pytest.mark.parametrize(
    "group", ["", ".", "/", "user.slice", "sparkfleet-a/..", "sparkfleet-a/../user.slice"]
)
def test_no_path_leads_to_a_cgroup_of_the_machine(group):
    with pytest.raises(ValueError, match="no group of a sandbox"):
        cgroups.folders(group)


def test_a_process_that_took_over_a_members_id_is_not_killed(monkeypatch, tmp_path):
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as member:
        with subprocess.Popen("cat", stdin=subprocess.PIPE) as stranger:
            listings = iter([{member.pid, stranger.pid}, {member.pid}])
            monkeypatch.setattr(kill_members, "members", lambda listing: next(listings))
            kill_members.kill(tmp_path)
        assert stranger.returncode == 0
    assert member.returncode == -9


@pytest.mark.sandbox
def test_the_kernel_holds_a_group_to_its_cap(new_group):
    group = new_group()
    cgroups.create(group, Cap(64 * MIB, 8))
    with start_in(group, f"print('began'); b'x' * {128 * MIB}; print('survived')") as greedy:
        assert greedy.stdout.read() == "began\n"
    threads = (
        "for n in range(20): threading.Thread(target=time.sleep, args=[60], daemon=True).start(); print(n)"
    )
    with start_in(group, f"import threading, time\n{threads}") as busy:
        assert len(busy.stdout.readlines()) == 7


@pytest.mark.sandbox
def test_nothing_joins_a_group_that_has_no_cap(new_group):
    with start_in(new_group(), "print('ran')") as process:
        assert process.stdout.read() == ""


@pytest.mark.sandbox
def test_of_two_that_start_at_once_only_one_gets_the_room(new_group):
    most = capacity.fit(Memory(0, 1 << 60), cgroups.running()).memory * 2 // 3

    def start(group):
        try:
            with capacity.admitted(group, Memory(most, most)):
                process = start_in(group, "import time; print('began'); time.sleep(60)")
                assert process.stdout.readline() == "began\n"
        except SparkfleetError:
            return None
        return process

    groups = [new_group(), new_group()]
    with ThreadPoolExecutor() as pool:
        [winner] = filter(None, pool.map(start, groups))
    for group in groups:
        cgroups.destroy(group)
    with winner:
        assert winner.wait() != 0


@pytest.mark.sandbox
@pytest.mark.parametrize(
    ("size", "status", "said"),
    [
        ("999999", 1, "needs 999999 GiB of memory"),
        ("lots", 2, "whole number of GiB"),
        ("0", 2, "whole number"),
    ],
)
@pytest.mark.parametrize("command", [["sandbox", "up", "--bare"], ["demo"]])
def test_a_size_that_cannot_be_had_is_refused_before_any_download(tmp_path, command, size, status, said):
    env = {"SPARKFLEET_CACHE": str(tmp_path), "SPARKFLEET_SANDBOX_MEMORY": size}
    result = CliRunner().invoke(main, command, env=env)
    assert result.exit_code == status
    assert said in result.output
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("linked", [False, True])
def test_down_leaves_a_folder_that_it_did_not_make(monkeypatch, tmp_path, linked):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path))
    sandbox = Sandbox("notes")
    sandbox.folder.parent.mkdir()
    folder = tmp_path / "mine" if linked else sandbox.folder
    folder.mkdir()
    (folder / "hosts.yml").write_text("mine")
    if linked:
        sandbox.folder.symlink_to(folder)
    with pytest.raises(SparkfleetError, match="left alone"):
        sandbox.down()
    assert (sandbox.folder / "hosts.yml").read_text() == "mine"


@pytest.mark.sandbox
def test_removal_stops_at_a_bind_mount(tmp_path):
    mine, inner = tmp_path / "mine", tmp_path / "disk/two words"
    mine.mkdir()
    inner.mkdir(parents=True)
    (mine / "kept").touch()
    remove = "import sys, sparkfleet.sandbox.machine as m; m.remove(m.Path(sys.argv[1]))"
    script = 'mount --bind "$1" "$2" && exec "$3" -Bc "$4" "${2%/*}"'
    command = machine.as_root(
        "unshare", "--mount", "sh", "-c", script, "-", mine, inner, sys.executable, remove
    )
    done = subprocess.run(command, capture_output=True, text=True)
    assert f"Something is mounted on {inner}" in done.stderr
    assert (mine / "kept").exists()
