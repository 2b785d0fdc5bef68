"""Who runs the user's command and when: the decision as a table, and then whole clusters in the simulator."""

from dataclasses import replace

import pytest

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.monitoring import metrics
from sparkfleet_runtime.node.serving import notices, report
from sparkfleet_runtime.node.serving.notices import Peer
from tests.simulation import faults
from tests.simulation.host import Process
from tests.simulation.ssh import Channel
from tests.simulation.world import World

SERVING = {"rank": 0, "phase": "serving"}
FAILED = {"rank": 0, "reason": "rank 1 exited"}


def word(event, serial=5, stopped=False, addresses=("a", "b")):
    return {"last": {"serial": serial, "event": event}, "addresses": addresses, "stopped": stopped}


def heard(rank, *args, **options):
    return Peer(rank, word(*args, **options), 0, was_heard=True)


def silent(rank, seconds, was_heard=True):
    return Peer(rank, None, seconds, was_heard)


@pytest.mark.parametrize(
    ("last", "own", "peers", "event", "reason"),
    [
        ("up", SERVING, [heard(1, "up")], "up", None),
        ("up", FAILED, [heard(1, "up")], "down", "rank 1 exited"),
        ("up", FAILED, [silent(1, 1)], "down", "rank 1 exited"),
        ("down", FAILED, [heard(1, "down")], "down", None),
        ("down", SERVING, [heard(1, "down")], "up", "all ranks serve"),
        # Deploys.
        ("stopped", SERVING, [heard(1, "stopped")], "up", None),
        ("stopped", FAILED, [heard(1, "stopped")], "stopped", None),
        ("up", FAILED | {"switching": True}, [heard(1, "up")], "up", None),
        ("down", SERVING | {"switching": True}, [heard(1, "down")], "down", None),
        ("up", FAILED, [heard(1, "up", stopped=True)], "stopped", None),
        ("down", FAILED, [heard(1, "down", stopped=True)], "down", None),
        ("up", FAILED, [heard(1, "down", 9, addresses=("b",))], "stopped", None),
        # Workers.
        ("up", {"rank": 1}, [heard(0, "up")], "up", None),
        ("up", {"rank": 1}, [silent(0, 9)], "up", None),
        ("up", {"rank": 1}, [silent(0, 11)], "down", "rank 0 cannot be reached from this node"),
        ("up", {"rank": 1, "pid": 7}, [silent(0, 900)], "up", None),
        ("up", {"rank": 2}, [silent(0, 11), heard(1, "up")], "up", None),
        # After a boot.
        ("up", {"rank": 0}, [heard(1, "down", 6)], "down", None),
        ("up", SERVING, [heard(1, "down", 6)], "up", "all ranks serve"),
        ("stopped", SERVING, [heard(1, "down")], "up", "all ranks serve"),
        ("up", {"rank": 0, "waiting_for": "rank 1"}, [silent(1, 60, False)], "up", None),
        ("up", {"rank": 0, "waiting_for": "rank 1"}, [silent(1, 121, False)], "down", "it waits for rank 1"),
        ("up", {"obstacle": "no address"}, [silent(0, 121, False)], "down", "no address"),
    ],
)
def test_the_decision(last, own, peers, event, reason):
    decision = notices.decide(word(last), report.parse(own), peers)
    assert (decision.last["event"], decision.reason) == (event, reason)


class Told(World):
    """Its hosts have a command, which notes what it is told."""

    def __init__(self, monkeypatch, size):
        self.told = []
        self.command_seconds, self.command_fails = 0.5, False
        start = Process.__init__

        def start_with_command(process, host):
            start(process, host)
            process.machine = replace(process.machine, run_command=lambda _, given: self._run(process, given))

        monkeypatch.setattr(Process, "__init__", start_with_command)
        monkeypatch.setattr(Channel, "_setup_is_valid_command", lambda *_: True, raising=False)
        super().__init__(size=size)
        self.lab = self.lab.setting(notify_command="true")

    def run(self, kind, **changes):
        self.lab = replace(self.lab, **changes)
        status = super().run(kind).exit_status
        self.wait(5)
        return status

    def _run(self, process, variables):
        self.told.append(f"{variables['SPARKFLEET_HOST']} {variables['SPARKFLEET_EVENT']}")
        process.sleep(self.command_seconds)
        if self.command_fails:
            raise SparkfleetError("it was killed")

    def after(self, seconds):
        self.wait(seconds)
        told, self.told = self.told, []
        return told

    def metric(self, name, **labels):
        samples = metrics.serving_samples(Process(self.lab.hosts[0]).machine)
        return next(s.value for s in samples if s.name == f"sparkfleet_{name}" and s.labels == labels)

    def switch_off(self, *ranks):
        self.referee.struck(1000, harms_ranks=True)
        for rank in ranks:
            self.hosts[rank].power_off()

    def switch_on(self):
        for host in self.hosts:
            host.power_on()


@pytest.fixture
def world(monkeypatch, request):
    with Told(monkeypatch, getattr(request, "param", 4)) as world:
        assert world.run("serve") == 0
        assert world.after(0) == []
        yield world


@pytest.mark.parametrize("world", [1, 4], indirect=True)
def test_a_crash_is_told_once_and_counted_for_good(world):
    faults.kill_rank(world, world.hosts[-1])
    assert world.after(150) == ["spark-1 down", "spark-1 up"]
    assert world.run("upgrade", release="r2") == 0
    assert (world.metric("restarts_total"), world.metric("phase", phase="serving")) == (1, 1)


@pytest.mark.parametrize(("off", "speaker"), [([0], 2), ([0, 1], 3), ([2], 1)])
def test_the_lowest_rank_that_lives_tells_of_a_dead_node(world, off, speaker):
    world.switch_off(*off)
    assert world.after(200) == [f"spark-{speaker} down"]
    world.switch_on()
    assert world.after(100) == ["spark-1 up"]


def test_an_outage_is_not_told_again_when_its_teller_dies_or_all_reboot(world):
    world.switch_off(3)
    assert world.after(60) == ["spark-1 down"]
    world.switch_off(0)
    assert world.after(60) == []
    world.switch_off(1, 2)
    world.switch_on()
    assert world.after(100) == ["spark-1 up"]


@pytest.mark.parametrize("world", [1, 4], indirect=True)
def test_a_power_cut_is_told_afterwards(world):
    faults.cut_all_power(world, None)
    assert world.after(200) == ["spark-1 down", "spark-1 up"]


def test_deploys_are_no_outage_even_if_they_fail(world):
    assert world.run("upgrade", release="r2") == 0
    for flaw in ("crash", "hang", "wrong"):
        assert world.run("upgrade", release=f"r3-{flaw}") == 1
        assert sum(f"release r3-{flaw} has ended as failed: " in line for line in world.lines) == 1
    assert world.run("stop") == 0
    world.wait(100)
    assert (world.metric("stopped"), world.metric("phase", phase="stopped")) == (1, 1)
    assert world.run("serve", release="r2") == 0
    assert world.run("serve", hosts=world.lab.hosts[::-1]) == 0
    assert world.run("serve", hosts=world.lab.hosts[1:3]) == 0
    assert world.after(200) == []
    assert world.metric("restarts_total") == 0


def test_a_watchdog_that_is_replaced_is_no_outage(world):
    for host in world.hosts:
        faults.kill_watchdog(world, host)
    assert world.after(150) == []


def test_a_command_that_hangs_delays_no_restart(world):
    world.command_seconds, world.command_fails = 300, True
    faults.kill_rank(world, world.hosts[1])
    assert world.after(100) == ["spark-1 down"]
    assert world.metric("phase", phase="serving")
    assert world.after(600) == ["spark-1 up"]
    assert any("failed for the event down: it was killed" in line for line in world.lines)
