"""The order of an update, and where it ends after a failure, on hosts that answer from data."""

from types import SimpleNamespace

import gevent
import pytest

from sparkfleet.cuda.wants import Wants
from sparkfleet.maintenance import procedure
from sparkfleet.maintenance.host import Host
from sparkfleet.maintenance.procedure import Procedure
from sparkfleet.remote.channel import Unreachable
from sparkfleet.serving.stopping import is_paused
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.cuda import setup, survey
from sparkfleet_runtime.node.maintenance import firmware, unit
from tests.cuda.test_plan import PROVISIONED, next_boot, smi
from tests.spark.planning import Described, Plan
from tests.spark.repositories import KERNEL, KHO_KERNEL, MODULES

IMAGE = {"name": f"linux-image-{KERNEL}", "old": None, "new": "1"}
DEVICE = {"name": "EC", "old": "1", "new": "2", "needs_reboot": True, "needs_shutdown": False}


class Cluster:
    """Three hosts get a kernel and firmware. The arguments say what goes wrong."""

    def __init__(self, installed=None, booted=None, firmware_error="", still_offered=()):
        packages = PROVISIONED["packages"] | {MODULES: "6.17.0-1032.32"}
        self.installed = next_boot(KERNEL) | {"packages": packages} | (installed or {})
        self.booted = {"kernel": KERNEL} | (booted or {})
        self.firmware_error, self.still_offered = firmware_error, list(still_offered)
        self.events, self.surveys = [], {}

    def answer(self, node, function, *args):
        seen = self.surveys.setdefault(node, dict(PROVISIONED))
        if function is survey.survey:
            return dict(seen)
        if function is firmware.survey:
            return {"devices": self.still_offered}
        if function is unit.update:
            self.events.append(f"{node} {'with' if args[0]['firmware'] else 'without'} firmware")
            seen.update(self.installed)
            return {"error": "", "firmware_error": self.firmware_error if args[0]["firmware"] else ""}
        assert function is setup.reboot
        self.events.append(f"{node} reboots")
        seen.update(self.booted)
        return None

    def update(self):
        """Returns why it has failed."""
        with pytest.raises(SparkfleetError) as failure:
            self.carry_out()
        return str(failure.value)

    def carry_out(self):
        plan = Plan(self.answer, size=3, reboot=True)
        offer = {"whole": {"updates": [IMAGE]}, "unfinished": {}}
        stack = plan.cluster.stack
        hosts = [Host(Wants.observe(node, stack), offer, {"devices": [DEVICE]}) for node in plan.run.nodes]
        plan.run.conclude = self.events.append
        carried_out = Procedure(plan.run, plan.cluster, hosts, launch=None, was_paused=False)
        carried_out.update()
        carried_out.finish()


class BehindOne(Cluster):
    """SSH jumps through spark-1, whose reboot ends the connections to the others. They install slowly."""

    def __init__(self):
        super().__init__()
        self.cut = set()

    def answer(self, node, function, *args):
        if function is unit.update and node.rank:
            gevent.sleep(0)
        if node.name in self.cut:
            raise Unreachable(f"{node}: the connection was lost")
        return super().answer(node, function, *args)

    def reconnect(self, node):
        if node.rank == 0:
            self.cut = {"spark-2", "spark-3"}
        self.cut.discard(node.name)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(procedure, "_SETTLE_SECONDS", -1)
    monkeypatch.setattr(Described, "reconnect", lambda *_: None)
    monkeypatch.setattr(Described, "open", lambda _: None)


def test_a_host_that_does_not_come_back_is_the_only_one_touched(monkeypatch):
    def never(node, timeout):
        raise Unreachable(f"{node}: not back")

    monkeypatch.setattr(Described, "reconnect", never)
    cluster = Cluster()
    assert "spark-3: not back\nNothing was installed on spark-1, spark-2." in cluster.update()
    assert cluster.events == ["spark-3 with firmware", "spark-3 reboots"]


@pytest.mark.parametrize(
    ("booted", "words"),
    [
        ({"kernel": PROVISIONED["kernel"]}, "came back with the kernel 6.17.0-1021-nvidia"),
        ({"gpu": smi("failed", error="No devices were found")}, "No devices were found"),
    ],
)
def test_so_is_one_that_comes_back_unwell(booted, words):
    cluster = Cluster(booted=booted)
    assert words in cluster.update()
    assert cluster.events == ["spark-3 with firmware", "spark-3 reboots"]


def test_hosts_behind_a_jump_host_that_reboots_are_seen_through(monkeypatch):
    cluster = BehindOne()
    monkeypatch.setattr(Described, "reconnect", lambda node, _: cluster.reconnect(node))
    monkeypatch.setattr(Described, "open", lambda node: cluster.cut.discard(node.name))
    cluster.carry_out()
    assert sum(event.endswith("reboots") for event in cluster.events) == 3
    assert "lab is updated" in cluster.events[-1]


@pytest.mark.parametrize("kernel", [KHO_KERNEL, "7.0.0-30-generic"])
def test_grubs_menu_is_read_again_before_the_reboot(kernel):
    cluster = Cluster(installed=next_boot(kernel))
    assert f"was not rebooted, since GRUB would start the kernel {kernel}" in cluster.update()
    assert cluster.events == ["spark-3 with firmware"]


def test_a_kernel_that_has_come_without_its_module_is_not_booted():
    cluster = Cluster(installed={"packages": PROVISIONED["packages"]})
    assert "has no module for the GPU" in cluster.update()
    assert cluster.events == ["spark-3 with firmware"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [({"firmware_error": "no room"}, "spark-3: no room"), ({"still_offered": [DEVICE]}, "still has")],
)
def test_firmware_that_fails_is_tried_on_no_other_host_and_the_rest_goes_on(fault, words):
    cluster = Cluster(**fault)
    assert words in cluster.update()
    others = {f"spark-{number} {step}" for number in (1, 2) for step in ("without firmware", "reboots")}
    assert set(cluster.events[2:6]) == others


STOP, PAUSE = {"cause": "stop", "changes": []}, {"cause": "stop", "changes": ["for maintenance"]}
START = {"cause": "maintenance", "changes": []}


@pytest.mark.parametrize(
    ("wanted", "history", "expected"),
    [
        ("stopped", [], False),
        ("stopped", [PAUSE], True),
        ("stopped", [PAUSE, START], True),
        ("running", [PAUSE, START], False),
        ("stopped", [PAUSE, START, STOP], False),
    ],
)
def test_only_what_maintenance_stopped_is_started_again(wanted, history, expected):
    assert is_paused(SimpleNamespace(state={"wanted": wanted, "history": history})) == expected
