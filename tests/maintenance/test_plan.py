"""What maintain.py takes of what a real apt offers, on hosts that have never served."""

import shutil
from types import SimpleNamespace

import gevent
import pytest

from sparkfleet import maintenance
from sparkfleet.maintenance import role
from sparkfleet.maintenance.agenda import Agenda
from sparkfleet.release.plan import Change, Conclusion, Note
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.cuda import setup
from sparkfleet_runtime.node.system import apt, before, sbsa
from tests.cuda.test_plan import next_boot, smi
from tests.maintenance.described import BASE, DRIVER, INSTALLED, KERNEL, OURS, Machine, level
from tests.spark.planning import Plan
from tests.spark.repositories import KHO_KERNEL, META, MODULES

pytestmark = pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt")

NEW_KERNEL, NEW_DRIVER = "6.17.0-1032-nvidia", "580.173.02"
TOOL = {"tool": ("2", "")}
GOOD = level(NEW_KERNEL, NEW_DRIVER) | TOOL


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setattr(role, "Observed", lambda _: SimpleNamespace(state=state.empty(), surveys={}))

    folders = {}

    def plan(*machines, **settings):
        def answer(node, function, *args):
            if function is sbsa.survey:
                return None
            machine = machines[node.rank]
            machine.enter(folders.setdefault(machine, tmp_path / str(len(folders))), monkeypatch)
            return machine.answer(function, *args)

        found = Plan(answer, size=len(machines), **settings).of(maintenance.update)
        found.notes = "\n".join(item.text for item in found.items(Note | Conclusion))
        found.text = "\n".join(f"{change.summary}\n{change.diff}" for change in found.items(Change))
        found.reboots = [change.nodes[0].name for change in found.items(Change) if change.cost.reboot]
        return found

    return plan


def test_the_plan_names_versions_and_costs(plan):
    machines = [Machine(GOOD, fwupd={"offered": "2.0"}) for _ in range(2)]
    found = plan(*machines, reboot=True)
    assert not found.problems
    assert f"kernel {KERNEL} -> {NEW_KERNEL}" in found.text
    assert f"driver {DRIVER} -> {NEW_DRIVER}" in found.text
    assert "firmware of Embedded Controller 1.0 -> 2.0" in found.text
    assert "tool 1 -> 2" in found.text
    assert f"linux-modules-nvidia-580-open-{KERNEL} 6.17.0-1021.1 is removed" in found.text
    assert "spark-2 goes first" in found.text
    assert found.reboots == ["spark-1", "spark-2"]
    assert sum(change.cost.download_bytes for change in found.items(Change)) == 2 * (7000 + 524288)


KEPT = [
    (Machine(level(KHO_KERNEL, NEW_DRIVER) | TOOL), "7.0.0-1019-nvidia is refused, since it breaks RDMA"),
    (Machine(level("7.0.0-1025-nvidia", DRIVER) | TOOL), "may reboot in a loop"),
    (Machine(level(NEW_KERNEL, "590.48.01") | TOOL), "the driver 590.48.01 is refused"),
    (Machine(GOOD, held=[MODULES], ours=set(OURS) - {MODULES}), f"you hold {MODULES}"),
    (
        Machine({name: GOOD[name] for name in (META, f"linux-image-{NEW_KERNEL}", "tool")}),
        "has no module for it",
    ),
    (Machine(GOOD, **next_boot(KERNEL, is_default=False)), f"would boot the kernel {KERNEL}"),
    (Machine(level(KHO_KERNEL, NEW_DRIVER) | TOOL, ours=[]), "is refused"),
]


@pytest.mark.parametrize(("machine", "words"), KEPT)
def test_a_kernel_or_driver_that_cannot_serve_stays_away_and_the_rest_comes(plan, machine, words):
    found = plan(machine, reboot=True)
    assert words in found.notes
    assert "update 1 package\n      tool 1 -> 2" in found.text
    assert (found.problems, found.reboots) == ("", [])


def test_a_known_bad_kernel_is_taken_with_the_flag_that_cures_it(plan):
    found = plan(Machine(level(KHO_KERNEL, DRIVER), **next_boot(KERNEL, "kho=off")), reboot=True)
    assert f"-> {KHO_KERNEL}" in found.text
    assert not found.problems


def test_no_host_is_rebooted_into_a_bad_kernel_that_somebody_installed(plan):
    installed = INSTALLED | level(KHO_KERNEL, DRIVER)
    machine = Machine({}, installed=installed, fwupd={"offered": "2.0"}, **next_boot(KHO_KERNEL))
    assert plan(machine, reboot=True).checks == {"kho"}
    assert not plan(machine, reboot=True, maintain_firmware=False).items(Change)


def test_hosts_that_would_differ_all_keep_their_kernel(plan):
    found = plan(Machine(GOOD), Machine(TOOL), reboot=True)
    assert "the hosts would differ" in found.notes
    assert (found.problems, found.reboots) == ("", [])


def test_a_host_that_lags_is_brought_to_the_others_level(plan):
    seen = {"kernel": NEW_KERNEL, "module": NEW_DRIVER, "gpu": smi(driver=NEW_DRIVER)} | next_boot(NEW_KERNEL)
    found = plan(Machine(GOOD), Machine(GOOD, installed=BASE | GOOD, **seen), reboot=True)
    assert (found.problems, found.reboots) == ("", ["spark-1"])


def test_a_generic_kernel_and_another_toolkit_are_left_out(plan):
    metas = {"linux-image-generic": ("1", ""), "cuda-toolkit": ("1", "")}
    offered = {
        "linux-image-generic": ("2", "linux-image-7.0.0-30-generic"),
        "linux-image-7.0.0-30-generic": ("2", ""),
        "cuda-toolkit": ("2", "cuda-toolkit-13-1"),
        "cuda-toolkit-13-1": ("2", ""),
        "cuda-toolkit-13-0": ("13.0.3-1", ""),
    }
    found = plan(Machine(offered, installed=INSTALLED | metas))
    assert "left out" in found.notes
    assert "update 1 package\n      cuda-toolkit-13-0 13.0.2-1 -> 13.0.3-1" in found.text


def test_a_reboot_that_is_not_allowed_is_refused_with_both_ways_on(plan):
    machine = Machine(GOOD, fwupd={"offered": "2.0"})
    refusal = plan(machine).problems
    assert "--data sparkfleet_reboot=true" in refusal
    assert "--data sparkfleet_maintain_driver=false --data sparkfleet_maintain_firmware=false" in refusal
    rest = plan(machine, maintain_driver=False, maintain_firmware=False)
    assert not rest.problems
    assert "update 1 package\n" in rest.text


def test_a_serving_cluster_cannot_skip_the_reboot(plan, monkeypatch):
    machine = Machine(GOOD)
    assert not plan(machine, skip_checks=["reboot"]).problems
    serving = SimpleNamespace(state=state.empty() | {"wanted": "running"}, surveys={})
    monkeypatch.setattr(role, "Observed", lambda _: serving)
    monkeypatch.setattr(role.restarting, "refusal", lambda _: None)
    assert "needs a reboot" in plan(machine, skip_checks=["reboot"]).problems


def test_a_package_that_only_asks_for_a_reboot_gets_one_if_that_is_allowed(plan):
    machine = Machine({"rsync": ("2", "")})
    assert plan(machine, reboot=True).reboots == ["spark-1"]
    found = plan(machine)
    assert (found.problems, found.reboots) == ("", [])


def test_an_update_that_would_remove_what_a_deploy_needs_is_refused(plan):
    offered = {"tool": ("2", "Conflicts: rsync\nEssential: yes")}
    assert "would remove rsync" in plan(Machine(offered)).problems


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        (Machine(None), "apt could not read all of its sources"),
        (Machine({}, fwupd={"offline": ""}), "Failed to download metadata"),
    ],
)
def test_a_host_that_could_not_look_is_not_called_up_to_date(plan, machine, words):
    assert words in plan(machine).problems


def test_firmware_that_needs_the_power_switch_is_left_to_the_owner(plan):
    found = plan(Machine({}, fwupd={"offered": "2.0", "needs": "needs-shutdown"}), reboot=True)
    assert "needs the host switched off and on" in found.notes
    assert not found.items(Change)


def test_part_of_a_cluster_is_refused(plan):
    assert "updated together" in plan(Machine(GOOD), Machine(GOOD), ranks=[0]).problems


@pytest.mark.parametrize(("is_whole", "ours"), [(True, [META]), (False, [META, MODULES])])
def test_without_a_whole_record_the_holds_on_driver_and_kernel_are_ours(monkeypatch, is_whole, ours):
    monkeypatch.setattr(before, "read", lambda: {"is_whole": is_whole, "holds": [META, "unheld-since"]})
    monkeypatch.setattr(apt, "held", lambda: [META, MODULES, "tool"])
    assert setup.our_holds() == sorted(ours)


def test_steps_keep_their_order_and_none_follows_a_failure():
    done = []

    def fail():
        gevent.sleep(0)
        done.append("failed")
        raise SparkfleetError("no")

    def attempt(action):
        with pytest.raises(SparkfleetError):
            action()

    agenda = Agenda()
    agenda.add(lambda: done.append("first"))
    actions = [agenda.add(fail), agenda.add(lambda: done.append("last"))]
    gevent.joinall([gevent.spawn(attempt, action) for action in reversed(actions)], raise_error=True)
    assert done == ["first", "failed"]


def test_no_host_is_rebooted_into_a_kernel_that_somebody_installed_without_its_module(plan):
    installed = INSTALLED | {f"linux-image-{NEW_KERNEL}": ("1", "")}
    machine = Machine(TOOL, installed=installed, fwupd={"offered": "2.0"}, **next_boot(NEW_KERNEL))
    assert f"linux-modules-nvidia-580-open-{NEW_KERNEL}" in plan(machine, reboot=True).problems
    rest = plan(machine, reboot=True, maintain_firmware=False)
    assert (rest.problems, rest.reboots) == ("", [])


def test_a_kernel_that_an_interrupted_run_installed_is_booted(plan):
    installed = INSTALLED | level(NEW_KERNEL, DRIVER)
    found = plan(Machine({}, installed=installed, **next_boot(NEW_KERNEL)), reboot=True)
    assert (found.problems, found.reboots) == ("", ["spark-1"])


COMMON = "nvidia-kernel-common-580"
ONLY_DRIVER = level(KERNEL, NEW_DRIVER) | {
    f"linux-modules-nvidia-580-open-{KERNEL}": ("6.17.0-1021.2", f"{COMMON} (= {NEW_DRIVER}-0ubuntu1)")
}
NO_GPU = {"gpu": smi("failed", error="Driver/library version mismatch")}
CUT_SHORT = {
    "all is unpacked": Machine(GOOD, installed=BASE, unpacked=GOOD, **NO_GPU),
    "a part is unpacked": Machine(GOOD, unpacked={COMMON: GOOD[COMMON]}, **NO_GPU),
    "a part is installed, and no module is loaded": Machine(
        ONLY_DRIVER, installed=INSTALLED | {COMMON: GOOD[COMMON]}, module=None, **NO_GPU
    ),
}


@pytest.mark.parametrize("how", CUT_SHORT)
def test_an_update_that_was_cut_short_amid_the_driver_is_finished(plan, how):
    machine = CUT_SHORT[how]
    found = plan(Machine(machine.offered), machine, reboot=True)
    assert "keeps its kernel" not in found.notes
    assert (found.problems, found.reboots) == ("", ["spark-1", "spark-2"])


def test_a_driver_that_nothing_holds_is_not_removed(plan):
    offered = {"tool": ("2", "Conflicts: nvidia-kernel-common-580\nEssential: yes")}
    assert "nvidia-driver-580-open" in plan(Machine(offered, ours=[]), reboot=True).problems


def test_the_plan_tells_of_holds_that_the_host_did_not_have(plan):
    assert "held" in plan(Machine(TOOL, ours=[])).text
    assert "held" not in plan(Machine(TOOL, ours=[]), skip_checks=["hold"]).text
    assert "held" not in plan(Machine(TOOL)).text
