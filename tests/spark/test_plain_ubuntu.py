"""From bare Ubuntu on a switch to provisioned, and then the faults of a switch."""

import re
from types import SimpleNamespace

import pytest

from tests.sandbox.lab import wait_until
from tests.serving.fleet import HOSTS
from tests.spark.repositories import DRIVER, KERNEL, META, MODULES
from tests.spark.simulation import FIRMWARE, HARDWARE, P0, P1, Sparks, switch

BOOT = "cat /proc/sys/kernel/random/boot_id"
DISK = "find /etc /opt /boot /var/lib/dpkg/status -type f -printf '%p %T@\\n' | sort | sha256sum"
WATCHDOG_DRIVER = "/sys/bus/platform/devices/sbsa-gwdt.0/driver"
NOTE_DRIVER = f'APT::Update::Pre-Invoke {{ "test -e {WATCHDOG_DRIVER}; echo $? >> /run/apt-calls"; }};\n'
WHERE = """
from sparkfleet.release.apply import apply
from sparkfleet.release.plan import Note, role

@role("Where")
def where(run):
    for node in run.nodes:
        yield Note(f"{node.name} is reached at {node.facts['ssh_address']}.")

apply(where)
"""
DHCP_SERVER = f"""
[Match]
Name={P1[0]}
[Network]
Address=172.30.0.1/24
DHCPServer=yes
"""
DHCP_CLIENTS = f"network: {{version: 2, ethernets: {{{P1[0]}: {{dhcp4: true}}, {P1[1]}: {{dhcp4: true}}}}}}\n"
# As ufw's defaults, it lets pings and SSH in.
FIREWALL = """
table inet filter {
  chain input {
    type filter hook input priority 0; policy drop;
    ct state established,related accept
    iifname lo accept
    ip protocol icmp accept
    tcp dport 22 accept
  }
}
"""
HOLD_LOCK = """
import fcntl, os, time
lock = open("/var/lib/dpkg/lock-frontend", "w")
fcntl.lockf(lock, fcntl.LOCK_EX)
open("/run/locked", "w")
while os.path.exists("/run/locked"):
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def sparks(new_module_lab, tmp_path_factory):
    sparks = Sparks(new_module_lab, tmp_path_factory.mktemp("ubuntu"), fabric=switch, dgx_os=False)
    for host in HOSTS:
        sparks.lab.cut(host, *(P1 if host == "spark-2" else P0))
    return sparks


@pytest.fixture(scope="module")
def bare(sparks):
    """With odd login shells, a locale that is not installed, and a greeting."""
    for host, shell in (("spark-1", "tcsh"), ("spark-2", "fish")):
        sparks.lab.install(host, shell)
        sparks.on(host, f"usermod --shell /usr/bin/{shell} spark")
    sparks.on("spark-3", "echo LC_TIME=de_DE.UTF-8 >> /etc/environment")
    sparks.write("spark-4", "/home/spark/.bashrc", "printf 'Welcome to the lab, '\n")
    return sparks.stage()


@pytest.fixture(scope="module")
def provisioned(sparks, bare):
    """After a deploy that meets the package lock and may not reboot, and another that may."""
    sparks.at(bare)
    boots = sparks.everywhere(BOOT)
    sparks.write("spark-4", "/etc/apt/apt.conf.d/note-driver", NOTE_DRIVER)
    sparks.write("spark-1", "/run/hold.py", HOLD_LOCK)
    sparks.on("spark-1", "systemd-run python3 /run/hold.py")
    wait_until(lambda: sparks.on("spark-1", "ls /run/locked", check=False))
    with sparks.lab.start_deploy(HARDWARE, "-y") as deploy:
        waited = any("[spark-1] Waiting for the package lock" in line for line in deploy.stdout)
        sparks.on("spark-1", "rm /run/locked")
        output = deploy.stdout.read()
    first = SimpleNamespace(
        waited=waited,
        returncode=deploy.returncode,
        output=output,
        apt_calls=sparks.on("spark-4", "cat /run/apt-calls").split(),
        boots_before=boots,
        boots_after=sparks.everywhere(BOOT),
        drivers=sparks.everywhere("dpkg-query --show --showformat='${Version}' nvidia-driver-580-open"),
        held=sparks.on("spark-3", "apt-mark showhold").split(),
    )
    sparks.deploy(reboot=True)
    second = SimpleNamespace(
        kernels=sparks.everywhere("cat /proc/sys/kernel/osrelease"),
        flags=sparks.on("spark-4", "cat /proc/cmdline"),
        addresses={host: sparks.addresses(host) for host in HOSTS},
        arp_ignore=sparks.on("spark-2", f"cat /proc/sys/net/ipv4/conf/{P0[0]}/arp_ignore"),
        netplan_mode=sparks.on("spark-2", "stat -c %a /etc/netplan/99-sparkfleet.yaml"),
    )
    return sparks.stage(first=first, second=second)


def test_any_login_shell_locale_and_greeting_will_do(sparks, bare, tmp_path):
    sparks.at(bare)
    (tmp_path / "where.py").write_text(WHERE)
    output = sparks.deploy(script=tmp_path / "where.py")
    for host in sparks.lab.hosts:
        assert f"{host.name} is reached at {host.address}." in output


def test_a_dry_run_shows_the_plan_and_writes_nothing(sparks, bare):
    sparks.at(bare)
    before = sparks.everywhere(DISK)
    output = sparks.deploy("--dry", script="deploys/provision.py")
    for step in (
        "load sbsa_gwdt",
        "add the signed repository",
        "nvidia-driver-580-open",
        "cuda-toolkit-13-0",
        "for a switch",
    ):
        assert step in output
    assert sparks.everywhere(DISK) == before
    assert not sparks.on("spark-1", f"ls -d {WATCHDOG_DRIVER}", check=False)


def test_a_repository_signed_by_another_key_is_not_added(sparks, bare):
    sparks.at(bare)
    output = sparks.deploy("--limit", "spark-1", ok=False, cuda_key="0" * 40)
    assert f"the key {'0' * 40} did not sign it" in output
    assert (
        sparks.on("spark-1", "ls /etc/apt/sources.list.d /etc/apt/keyrings | grep -c sparkfleet || true")
        == "0"
    )


def test_it_waits_for_the_package_lock_installs_and_stops_at_the_reboot(provisioned):
    seen = provisioned.first
    assert seen.waited and seen.returncode, seen.output
    assert f"{', '.join(HOSTS)}: reboot pending, for the new driver" in seen.output
    assert seen.boots_after == seen.boots_before
    assert seen.drivers == [f"{DRIVER}-0ubuntu0.24.04.1"] * 4
    assert set(seen.held) == {META, MODULES, "nvidia-driver-580-open", "nvidia-kernel-common-580"}


def test_the_watchdog_has_its_driver_before_apt_first_runs(provisioned):
    assert set(provisioned.first.apt_calls) == {"0"}


def test_when_allowed_it_reboots_and_goes_on_to_the_fabric(provisioned):
    seen = provisioned.second
    assert seen.kernels == [KERNEL] * 4
    assert "kho=off" in seen.flags
    assert seen.addresses["spark-1"] == [(P1[1], "10.200.1.1/24"), (P1[0], "10.200.0.1/24")]
    assert seen.addresses["spark-2"] == [(P0[1], "10.200.1.2/24"), (P0[0], "10.200.0.2/24")]
    assert seen.arp_ignore == "1"
    assert seen.netplan_mode == "600"


def test_it_lasts_through_a_reboot_and_a_second_run_changes_nothing(sparks, provisioned):
    sparks.at(provisioned)
    sparks.lab.reboot("spark-3")
    wait_until(lambda: len(sparks.addresses("spark-3")) == 2)
    wait_until(lambda: sparks.on("spark-3", f"ls -d {WATCHDOG_DRIVER}", check=False))
    before = sparks.everywhere(DISK)
    assert "No changes." in sparks.deploy(reboot=True)
    assert sparks.everywhere(DISK) == before


def test_a_switch_port_that_drops_jumbo_frames_and_a_slow_link_are_both_named(sparks, provisioned):
    sparks.at(provisioned)
    sparks.set_switch_mtu("spark-4", 1500)
    sparks.on("spark-1", f"python3 {FIRMWARE} slow-down {P1[0]}")
    output = sparks.deploy(ok=False)
    assert "small packets reach spark-4 (10.200.0.4, 10.200.1.4), and those of 9000 bytes" in output
    assert "spark-1: socket p1 runs at 100 Gb/s, not 200" in output


def test_a_pulled_cable_is_named_and_the_other_socket_needs_no_edit(sparks, provisioned):
    sparks.at(provisioned)
    sparks.lab.cut("spark-4", *P1)
    # Ports that are off would be given half a minute to train their links.
    sparks.on("spark-4", f"ip link set {P0[0]} up && ip link set {P0[1]} up")
    assert "spark-4: no ConnectX socket has a link. Check the cable" in sparks.deploy(ok=False)
    sparks.lab.restore("spark-4", *P0)
    sparks.deploy()
    assert sparks.addresses("spark-4") == [(P0[1], "10.200.1.4/24"), (P0[0], "10.200.0.4/24")]


def test_a_firewall_that_answers_pings_is_found_and_the_rule_that_is_named_opens_it(sparks, provisioned):
    sparks.at(provisioned)
    sparks.on("spark-2", "nft --file -", input=FIREWALL)
    output = sparks.deploy(ok=False)
    [problem] = re.findall(r"^ *(.*)\[check: tcp\]$", output, re.MULTILINE)
    assert problem.startswith("spark-2: answers pings from spark-1, spark-3, spark-4, and takes no TCP")
    rule = problem.split("`")[1]
    sparks.on("spark-2", f"nft 'insert rule inet filter input {rule}'")
    assert "No changes." in sparks.deploy()


def test_leases_with_a_gateway_are_replaced_as_the_refusal_advises(sparks, provisioned):
    """spark-4 stands for the switch's DHCP server."""
    sparks.at(provisioned)
    pair = ["spark-1", "spark-3"]
    sparks.write("spark-4", "/etc/systemd/network/00-server.network", DHCP_SERVER)
    sparks.on("spark-4", "networkctl reload")
    for host in pair:
        sparks.write(host, "/etc/netplan/40-cx7.yaml", DHCP_CLIENTS)
        sparks.on(host, "ip route replace default dev eth0 metric 50")
        sparks.on(host, f"ip link set {P1[0]} mtu 1500 && ip link set {P1[1]} mtu 1500")
        sparks.on(host, "rm /etc/netplan/99-sparkfleet.yaml && netplan generate && networkctl reload")
    for host in pair:
        wait_until(lambda host=host: sparks.on(host, "ip route").count("default via 172.30.0.1") == 2)

    refusal = sparks.deploy(ok=False, hosts=pair)
    assert "with sparkfleet_fabric_replace: true. [check: mtu]" in refusal
    assert "98-sparkfleet-kept.yaml" not in refusal
    assert "--- /etc/netplan/40-cx7.yaml" in sparks.deploy(hosts=pair, fabric_replace=True)
    assert sparks.addresses("spark-1") == [(P1[1], "10.200.1.1/24"), (P1[0], "10.200.0.1/24")]
    assert "172.30" not in sparks.on("spark-3", "ip route")
