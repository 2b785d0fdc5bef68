"""What a node finds of ours outside the root, in folders that stand for /etc, /proc and /var."""

import os
from types import SimpleNamespace

import pytest

from sparkfleet.fabric.netplan import render
from sparkfleet_runtime.node.cuda import repository
from sparkfleet_runtime.node.fabric import netplan
from sparkfleet_runtime.node.removal import accounts, boot_fixes, configuration, ports
from sparkfleet_runtime.node.system import apt, before, sbsa

PORT = "enp1s0f0np0"
THEIRS = f"network:\n  ethernets:\n    {PORT}: {{addresses: [192.168.7.1/24]}}\n"
DRIVER, KERNEL = "nvidia-driver-580-open", "linux-nvidia-hwe-24.04"


@pytest.fixture
def etc(tmp_path, monkeypatch):
    for module, name, value in (
        (before, "FOLDER", tmp_path / "record"),
        (before, "SYSCTLS", tmp_path / "sys"),
        (netplan, "OWN", tmp_path / netplan.OWN.name),
        (netplan, "KEPT", tmp_path / netplan.KEPT.name),
        (boot_fixes, "GRUB", tmp_path / "grub.d/zz-sparkfleet.cfg"),
        (boot_fixes, "PINS", tmp_path / "sparkfleet-cuda"),
        (boot_fixes, "MODPROBE", [tmp_path]),
        (sbsa, "UNIT", tmp_path / sbsa.UNIT.name),
        (repository, "APT", tmp_path),
        (accounts, "ETC", tmp_path),
        (configuration, "SYSCTL_FILES", [tmp_path / "sysctl.conf"]),
    ):
        monkeypatch.setattr(module, name, value)
    port = {"name": PORT, "mac": "", "mtu": 9000, "up": True, "master": None, "addresses6": []}
    monkeypatch.setattr(netplan, "present_ports", lambda: [port | {"addresses": ["10.200.0.1/24"]}])
    monkeypatch.setattr(boot_fixes, "run", lambda *argv, **options: SimpleNamespace(returncode=0))
    return tmp_path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def record(**fields):
    return before.read() | {"is_whole": True} | fields


@pytest.mark.parametrize("network_manager", [True, False])
def test_the_agent_reads_the_file_that_the_controller_writes(network_manager):
    text = render({PORT: "10.200.0.1/24", "enP2p1s0f0np0": "10.200.1.1/24"}, network_manager)
    assert netplan.addresses_in(text) == {PORT: ["10.200.0.1/24"], "enP2p1s0f0np0": ["10.200.1.1/24"]}


def test_without_a_record_the_latest_file_that_was_set_aside_comes_back(etc):
    write(netplan.OWN, render({PORT: "10.200.0.1/24"}, False))
    for name in ("40.yaml.replaced", "40.yaml.replaced~", "50.yaml.replaced", "50.yaml"):
        write(etc / name, THEIRS)
    write(etc / "wifi.yaml.replaced", "network: {}\n")
    found = ports.survey(record(is_whole=False))
    assert found["returning"] == {f"{etc}/40.yaml.replaced~": f"{etc}/40.yaml"}
    assert sorted(found["aside"]) == [f"{etc}/40.yaml.replaced", f"{etc}/50.yaml.replaced"]
    assert found["unknown"] == [PORT]


def test_ports_that_the_owner_has_taken_over_since_are_left_alone(etc):
    write(etc / "40.yaml.replaced", THEIRS)
    write(etc / "60.yaml", THEIRS)
    old = {"up": True, "mtu": 1500, "addresses": [], "ipv6": {}}
    found = ports.survey(record(netplans={f"{etc}/40.yaml.replaced": f"{etc}/40.yaml"}, ports={PORT: old}))
    assert not ports.has_work(found)


def test_after_a_kill_the_record_tells_which_ports_are_still_to_do(etc):
    found = ports.survey(record(leaving={PORT: ["10.200.0.1/24"]}))
    assert ports.has_work(found)
    assert found["reachable_at"] == ["10.200.0.1"]


@pytest.mark.parametrize(("is_whole", "doubtful"), [(True, []), (False, [DRIVER])])
def test_only_holds_that_are_known_to_be_ours_are_released(etc, monkeypatch, is_whole, doubtful):
    monkeypatch.setattr(apt, "held", lambda: [DRIVER, KERNEL, "docker-ce"])
    found = configuration.survey(record(is_whole=is_whole, holds=[KERNEL, "released-since"]))
    assert (found["holds"], found["doubtful_holds"]) == ([KERNEL], doubtful)


@pytest.mark.parametrize(("noted", "now", "after"), [("35", "0", "35"), (None, "0", "20"), ("35", "5", "5")])
def test_a_sysctl_gets_its_old_value_unless_somebody_has_changed_it_since(etc, noted, now, after):
    value, text = etc / "sys/vm/compaction_proactiveness", "vm.compaction_proactiveness = 0\n"
    if noted:
        write(value, noted)
        before.note_sysctls(etc / "sysctl.conf", text)
    write(etc / "sysctl.conf", text)
    write(value, now)
    before.note_sysctls(etc / "sysctl.conf", text)
    configuration.restore_sysctls(None)
    assert value.read_text().strip() == after


def test_boot_flags_are_handed_over_although_another_file_names_them(etc):
    """A later file undoes the owner's flag, which is why a deploy has added it."""
    ours = 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX kho=off pci=pcie_bus_safe"\nGRUB_TIMEOUT=10\n'
    write(etc / "grub", 'GRUB_CMDLINE_LINUX_DEFAULT="kho=off"\n')
    write(etc / "grub.d/50-console.cfg", 'GRUB_CMDLINE_LINUX_DEFAULT="console=tty0"\n')
    # The second round stands for a run that was killed before it had deleted our file.
    for _ in range(2):
        write(boot_fixes.GRUB, ours)
        [fix] = boot_fixes.survey()
        boot_fixes.settle(None, fix)
        assert sorted(os.listdir(etc / "grub.d")) == ["50-console.cfg", "zz-gb10.cfg"]
        assert (etc / "grub.d/zz-gb10.cfg").read_text() == ours
    assert boot_fixes.survey() == []


def test_the_watchdog_s_unit_and_the_pin_are_handed_over_only_where_they_are_needed(etc):
    write(sbsa.UNIT, "")
    write(boot_fixes.PINS, "")
    ours = "URIs: https://example.org/compute/cuda/repos/\nSigned-By: keyrings/sparkfleet-cuda.asc\n"
    write(etc / "sources.list.d/sparkfleet-cuda.sources", ours)
    assert [fix["heir"] for fix in boot_fixes.survey()] == [None, None]
    write(etc / "generic.conf", "blacklist sbsa_gwdt\n")
    write(etc / "sources.list.d/cuda.list", "deb https://example.org/compute/cuda/repos/ /\n")
    heirs = [fix["heir"] for fix in boot_fixes.survey()]
    assert heirs == [f"{etc}/gb10-sbsa-watchdog.service", f"{etc}/gb10-driver"]


def test_an_account_that_an_administrator_made_is_not_ours(etc):
    rows = [
        "sparkfleet:x:900:900::/nonexistent:/usr/sbin/nologin",
        "sparkfleet-build:x:901:901::/data/root/builds/home:/usr/sbin/nologin",
    ]
    write(etc / "passwd", "\n".join(rows))
    assert accounts.ours() == {"sparkfleet-build": "/data/root"}
