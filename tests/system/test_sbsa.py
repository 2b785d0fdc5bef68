"""The firmware's watchdog, in a folder that stands for /sys. tests/spark has real units and reboots."""

from subprocess import CompletedProcess

import pytest

from sparkfleet import system
from sparkfleet.release.plan import Change, Problem
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.system import sbsa
from tests.spark.planning import Plan

BARE = {"faults": [], "missing_packages": ["rsync"], "prepared": False, "agent": None}


class Host:
    def __init__(self, folder):
        self.device = folder / "sbsa-gwdt.0"
        self.device.mkdir()
        self.complaint = ""
        self.binds = True
        self.unit_state = "not-found"

    def run(self, argv, **_):
        if argv[:2] == ["systemctl", "enable"]:
            self.unit_state = "enabled"
        if argv[0] == "systemctl":
            return CompletedProcess(argv, 0, self.unit_state, "")
        if self.binds and not self.complaint and "--dry-run" not in argv:
            (self.device / "driver").mkdir()
        return CompletedProcess(argv, int(bool(self.complaint)), "", self.complaint)

    def plan(self, **settings):
        def answer(node, function, *args):
            return function(None) if function.__module__ == sbsa.__name__ else BARE

        return Plan(answer, size=1, **settings).of(system.base)

    def changes(self, **settings):
        return [change for change in self.plan(**settings).items(Change) if "sbsa_gwdt" in change.summary]


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path)
    monkeypatch.setattr(sbsa, "DEVICES", tmp_path)
    monkeypatch.setattr(sbsa, "UNIT", tmp_path / sbsa.UNIT.name)
    monkeypatch.setattr(sbsa, "run", host.run)
    return host


def test_the_driver_is_loaded_before_any_package_and_once(host):
    first, second, *_ = host.plan().items(Change)
    assert first.summary.startswith("load sbsa_gwdt now and at every boot")
    assert second.summary == "install rsync"
    first.action()
    assert host.changes() == []


def test_a_driver_that_is_loaded_today_is_loaded_at_every_boot(host):
    (host.device / "driver").mkdir()
    [change] = host.changes()
    change.action()
    assert host.changes() == []
    host.unit_state = "disabled"
    assert len(host.changes()) == 1


def test_a_host_without_that_watchdog_needs_nothing(host):
    host.device.rmdir()
    assert host.changes() == []


def test_a_kernel_without_the_module_is_refused_in_the_plan(host):
    host.complaint = "modprobe: FATAL: Module sbsa_gwdt not found in directory /lib/modules/6.8.0\n"
    plan = host.plan()
    assert plan.checks == {"sbsa-watchdog"}
    assert "every 20 minutes. modprobe says: modprobe: FATAL: Module sbsa_gwdt not found" in plan.problems
    assert not host.plan(skip_checks="sbsa-watchdog").problems


def test_a_module_that_does_not_take_the_device_stops_the_deploy(host):
    host.binds = False
    [change] = host.changes()
    with pytest.raises(SparkfleetError, match=r"did not take over.*add sbsa-watchdog to"):
        change.action()


def test_skipping_it_warns_and_leaves_the_host_alone(host):
    assert host.changes(skip_checks="sbsa-watchdog") == []
    [warning] = host.plan(skip_checks="sbsa-watchdog").items(Problem)
    assert "has no driver" in warning.message
