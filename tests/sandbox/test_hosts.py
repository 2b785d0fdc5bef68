"""The hosts behave like machines: these are the properties that other tests and the manual rely on."""

import os
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest

from sparkfleet.sandbox import capacity, cgroups, wiring
from sparkfleet.sandbox.host import Host
from sparkfleet_runtime.errors import SparkfleetError
from tests.sandbox.lab import Lab, wait_until
from tests.sandbox.snapshot import Snapshot

CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], 22), 1)"
# By their numbers in capabilities(7).
FORBIDDEN = {"dac_read_search": 2, "linux_immutable": 9, "sys_module": 16, "sys_rawio": 17, "sys_nice": 23}
FORBIDDEN |= {"sys_resource": 24, "sys_time": 25, "mknod": 27, "audit_control": 30, "syslog": 34, "bpf": 39}


@pytest.fixture(scope="module")
def bare(new_module_lab):
    return Snapshot(new_module_lab())


@pytest.fixture
def lab(bare, borrow):
    return borrow(bare)


def reaches(lab, host, address):
    return lab.on(host, "python3", "-c", CONNECT, address, check=False).returncode == 0


def test_hosts_boot_cleanly_each_with_its_own_name_key_and_disk(lab):
    lab.run("ssh", "spark-1", "sudo touch /etc/only-here")
    for host in lab.hosts:
        answer = lab.run("ssh", host.name, "hostname; systemctl is-system-running --wait; ls /etc").stdout
        assert answer.split()[:2] == [host.name, "running"]
        assert ("only-here" in answer) == (host.name == "spark-1")
    assert len({host.public_key for host in lab.hosts}) == 4


def test_hosts_and_their_consoles_run_within_one_cap(lab):
    cap = cgroups.running()[lab.hub]
    assert 2 * capacity.GIB <= cap.memory <= 4 * capacity.GIB
    assert cap.tasks == capacity.TASKS
    assert cgroups.memory_held(lab.hub) > 0
    command = lab.host("spark-1").console("sh", "-c", "echo ready; cat")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as console:
        assert console.stdout.readline() == b"ready\n"
        members = [*cgroups.processes(f"{lab.hub}/console"), *(host.init_process() for host in lab.hosts)]
        assert len(members) > 4
        for member in members:
            listed = Path(f"/proc/{member}/cgroup").read_text()
            assert listed.count(f":/{lab.hub}/") == len(cgroups.folders(lab.hub))


def test_a_second_sandbox_that_does_not_fit_is_refused_and_leaves_nothing(lab):
    alone = capacity.fit(capacity.Memory(0, 1 << 60), {}).memory
    second = Lab(memory=capacity.Memory(alone, alone))
    with pytest.raises(SparkfleetError, match=f"SPARKFLEET_SANDBOX={lab.name} sparkfleet sandbox down"):
        second.check_room(4)
    assert not any(path.exists() for path in (second.folder, *cgroups.folders(second.hub)))


@pytest.mark.parametrize("process", ["1", "self"])
def test_root_on_a_host_lacks_the_capabilities_that_reach_the_machine(lab, process):
    bounding = int(lab.on("spark-1", f"grep CapBnd /proc/{process}/status").stdout.split()[1], 16)
    assert bounding
    assert [name for name, number in FORBIDDEN.items() if bounding >> number & 1] == []


def test_a_host_is_given_none_of_the_machines_devices_or_settings(lab):
    lab.on("spark-1", "systemctl is-system-running --wait")
    devices = lab.on("spark-1", "find /dev -xdev -type b,c -printf '%f '")
    harmless = {"null", "zero", "full", "random", "urandom", "tty", "tun", "console", "ptmx"}
    assert "null" in devices.stdout
    assert set(devices.stdout.split()) <= harmless

    kinds = set(lab.on("spark-1", "findmnt --noheadings --output FSTYPE").stdout.split())
    assert not kinds & {"binfmt_misc", "autofs", "debugfs", "devtmpfs", "fusectl", "hugetlbfs", "tracefs"}

    # `-writable` asks access(2), and writes nothing. /proc/kmsg is a pipe of nspawn's.
    paths = ("/proc/[0-9]*", "/proc/kmsg", "/proc/pressure", "/proc/sys/net", "/sys/fs/cgroup")
    own = " -o ".join(f"-path '{path}'" for path in paths)
    search = f"find /proc /sys \\( {own} \\) -prune -o -type f -perm /222 -writable -print"
    assert lab.on("spark-1", search, check=False).stdout == ""


def test_a_hosts_mounts_and_process_groups_stay_its_own(lab):
    assert str(lab.folder) not in Path("/proc/self/mountinfo").read_text()
    # The leader of a group outside the PID namespace would show as 0.
    assert int(lab.on("spark-1", "ps -o pgid= -p $$").stdout) > 1


def test_the_console_enters_no_process_that_has_taken_over_a_hosts_id(lab, monkeypatch):
    monkeypatch.setattr(Host, "init_process", lambda host: os.getpid())
    done = lab.on("spark-1", "echo entered", check=False)
    assert done.stdout == ""
    assert "is not running" in done.stderr


def test_another_hosts_key_is_refused(lab):
    done = lab.run("ssh", "-oHostKeyAlias=spark-1", "spark-2", "true", check=False)
    assert done.returncode == 255
    assert "Host key verification failed" in done.stdout


def test_nothing_has_a_route_out_and_the_controller_is_not_on_the_fabric(lab):
    def networks(done):
        return [line.split()[0] for line in done.stdout.splitlines()]

    assert networks(lab.run("ip", "route")) == ["10.77.0.0/24"]
    assert networks(lab.on("spark-1", "ip", "route")) == ["10.77.0.0/24", "10.78.0.0/24"]
    assert lab.run("ip", "-o", "address", "show", "fabric").stdout == ""


def test_packages_come_from_the_mirror_and_the_fabric_carries_jumbo_frames(lab):
    assert lab.on("spark-1", "command -v ping || command -v rsync", check=False).returncode
    lab.install("spark-1", "iputils-ping")
    ping = ("ping", "-c1", "-W2", "-Mdo", "-s8972")
    assert lab.on("spark-1", *ping, "10.78.0.14", check=False).returncode == 0
    assert lab.on("spark-1", *ping, "10.77.0.14", check=False).returncode != 0
    assert "Read-only" in lab.on("spark-1", "touch /mirror/wheels/x", check=False).stderr


def test_a_reboot_keeps_the_disk_and_forgets_the_rest(lab):
    lab.install("spark-2", "nftables")
    lab.on("spark-2", "touch /opt/kept /run/lost; ip address add 10.99.0.1/24 dev fabric0")
    lab.on("spark-2", "nft add table inet t; nft 'add chain inet t c { type filter hook input priority 0; }'")
    lab.on("spark-2", "nft add rule inet t c iifname fabric0 drop")
    assert not reaches(lab, "spark-1", "10.78.0.12")
    lab.reboot("spark-2")
    assert reaches(lab, "spark-1", "10.78.0.12")
    assert lab.on("spark-2", "ls /opt/kept /run/lost", check=False).stdout == "/opt/kept\n"
    assert "10.99.0.1" not in lab.on("spark-2", "ip address").stdout


def test_a_power_cut_keeps_the_disk(lab):
    lab.on("spark-3", "touch /opt/kept; echo '# kept' >> /etc/hosts")
    # A later boot must not write through a link on the disk, which from outside leads to this machine.
    lab.on("spark-3", "mv ~spark/.ssh /srv/sandbox-keys && ln -s /srv/sandbox-keys ~spark/.ssh")
    lab.host("spark-3").power_off()
    assert not reaches(lab, "spark-1", "10.77.0.13")
    lab.start([lab.host("spark-3")])
    assert lab.run("ssh", "spark-3", "ls /opt; tail -n1 /etc/hosts").stdout == "kept\n# kept\n"


def test_one_cable_can_be_pulled_and_put_back(lab):
    lab.cut("spark-4", "fabric0")
    assert lab.on("spark-4", "cat /sys/class/net/fabric0/carrier").stdout == "0\n"
    assert not reaches(lab, "spark-1", "10.78.0.14")
    assert reaches(lab, "spark-1", "10.77.0.14")
    lab.restore("spark-4")
    wait_until(lambda: reaches(lab, "spark-1", "10.78.0.14"))


def test_links_can_be_shaped(lab):
    lab.shape("400mbit")
    assert lab.on("spark-1", "tc qdisc").stdout.count("rate 400Mbit") == 2
    lab.shape(None)
    assert "tbf" not in lab.on("spark-1", "tc qdisc").stdout


def test_a_hosts_loopback_can_be_reached(lab):
    lab.on("spark-4", "systemd-run python3 -m http.server --bind 127.0.0.1 --directory /etc 8000")
    wait_until(lambda: ":8000" in lab.on("spark-4", "ss -ltn").stdout)
    with lab.forward("spark-4", 8000) as url:
        assert urllib.request.urlopen(f"{url}/hostname").read() == b"spark-4\n"


def test_a_signal_reaches_the_controllers_command(lab):
    with lab.popen("sh", "-c", "echo ready; exec sleep 600") as command:
        assert command.stdout.readline() == "ready\n"
        lab.signal(command, signal.SIGKILL)
        assert command.wait(60) in (-signal.SIGKILL, 128 + signal.SIGKILL)


def test_a_ring_joins_neighbours_only_and_hosts_can_be_dressed_before_boot(new_lab, tmp_path):
    classes = tmp_path / "sys: class"
    (classes / "infiniband").mkdir(parents=True)

    def prepare(host):
        host.add_file("/usr/bin/probe", f"#!/bin/sh\necho I am {host.name}\n", 0o755)
        host.binds["/sys/class"] = classes

    ring = new_lab(fabric=wiring.ring, prepare=prepare)
    assert ring.on("spark-3", "probe; ls /sys/class").stdout == "I am spark-3\ninfiniband\n"
    reached = {
        host.name
        for host in ring.hosts[1:]
        for interface in host.interfaces[1:]
        if reaches(ring, "spark-1", interface.address.partition("/")[0])
    }
    assert reached == {"spark-2", "spark-4"}
