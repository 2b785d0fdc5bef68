"""DGX OS on a ring: a drifted lab, somebody else's netplan, and serving."""

import re

import pytest

from tests.sandbox.lab import wait_until
from tests.serving.baseline import restamp
from tests.serving.fleet import HOSTS, Fleet
from tests.spark.host.firmware import WATCHDOG
from tests.spark.repositories import DRIVER, KHO_KERNEL, OLD_DRIVER, nvidia_smi
from tests.spark.simulation import FIRMWARE, NCCL_NAMES, P0, P1, Sparks, ring

NCCL = "/opt/libnccl.so.2"
ROOT = "/usr/local/spark fleet 100%"
THEIRS = "/etc/netplan/40-cx7.yaml"
LOOPING_KERNEL = "7.0.0-1025-nvidia"
MANAGEMENT = "ip -oneline address show eth0; ip route show dev eth0"
# Goes before nmcli or networkctl on PATH. It brings the first port up anew, and then reports a failure.
FAIL_ONCE = """\
#!/bin/sh
/usr/bin/$(basename "$0") "$@" || exit
case "$*" in reconfigure* | *"connection up"*) rm "$0"; echo "the manager gave up" >&2; exit 1;; esac
"""


@pytest.fixture(scope="module")
def sparks(new_module_lab, tmp_path_factory):
    sparks = Sparks(new_module_lab, tmp_path_factory.mktemp("dgx"), fabric=ring, dgx_os=True)
    sparks.everywhere(f"echo {NCCL_NAMES} > {NCCL}")
    sparks.lab.variables |= {"sparkfleet_nccl_library": NCCL, "sparkfleet_root": ROOT}
    return sparks


def install_kernel(sparks, host, kernel, driver):
    module = f"mkdir -p /usr/lib/modules/{kernel} && echo {driver} > /usr/lib/modules/{kernel}/nvidia.ko"
    sparks.on(host, f"touch /boot/vmlinuz-{kernel} && {module} && update-grub")


def boot_with(sparks, host, kernel, driver):
    sparks.write(host, "/usr/bin/nvidia-smi", nvidia_smi(driver))
    sparks.on(host, "rm /boot/vmlinuz-*")
    install_kernel(sparks, host, kernel, driver)
    sparks.on(host, f"python3 {FIRMWARE} boot")


def their_addresses(host):
    """With other subnets and host numbers than ours."""
    number = int(host[-1])
    return {
        link.name: f"192.168.{10 * int(link.segment[-1]) + link.name.islower()}.{100 + number}/24"
        for link in ring(number, 4)
    }


def configure_by_hand(sparks, host, mtu):
    number = int(host[-1])
    ports = their_addresses(host)
    stanzas = "".join(f"    {port}: {{addresses: [{a}], mtu: {mtu}}}\n" for port, a in ports.items())
    renderer = "NetworkManager" if number % 2 else "networkd"
    sparks.write(host, THEIRS, f"network:\n  version: 2\n  ethernets:\n    renderer: {renderer}\n{stanzas}")
    if number % 2:
        apply = "nmcli connection reload" + "".join(
            f" && nmcli connection up netplan-{port}" for port in ports
        )
    else:
        apply = "systemctl start systemd-networkd && networkctl reload"
    sparks.on(host, f"chmod 600 {THEIRS} && netplan generate && {apply}")
    wait_until(lambda: sparks.addresses(host) == sorted(ports.items()))


@pytest.fixture(scope="module")
def stock(sparks):
    return sparks.stage()


@pytest.fixture(scope="module")
def theirs(sparks, stock):
    """Provisioned, on a netplan that somebody wrote."""
    sparks.at(stock)
    for host in HOSTS:
        configure_by_hand(sparks, host, mtu=9000)
    kept = "cat /etc/netplan/* /etc/apt/sources.list.d/*; dpkg-query --show '*nvidia*' 'cuda*'; ip -4 address"
    before = sparks.everywhere(kept)
    said = sparks.deploy()
    return sparks.stage(
        said=said,
        before=before,
        after=sparks.everywhere(kept),
        held=sparks.on("spark-1", "apt-mark showhold").split(),
        compaction=sparks.on("spark-1", "cat /proc/sys/vm/compaction_proactiveness"),
    )


@pytest.fixture(scope="module")
def ours(sparks, theirs):
    """Their netplan had a wrong MTU, and has been replaced."""
    sparks.at(theirs)
    sparks.on("spark-2", f"ip link set {P0[0]} mtu 1500")
    refusal = sparks.deploy(ok=False)
    before = sparks.everywhere(MANAGEMENT)
    sparks.deploy(fabric_replace=True)
    return sparks.stage(
        refusal=refusal,
        management_before=before,
        management_after=sparks.everywhere(MANAGEMENT),
        files=sparks.everywhere("cd /etc/netplan && echo *"),
        addresses=sparks.addresses("spark-3"),
    )


@pytest.fixture(scope="module")
def served(sparks, ours):
    """Serving, after a deploy that found a kernel with KHO running, and one that may loop installed."""
    sparks.at(ours)
    for host in HOSTS:
        boot_with(sparks, host, KHO_KERNEL, DRIVER)
        install_kernel(sparks, host, LOOPING_KERNEL, DRIVER)
    sparks.deploy(script="deploys/serve.py", reboot=True)
    fleet = Fleet(sparks.lab)
    as_the_rank_sees = f"nsenter --mount --target {fleet.pids()[0]}"
    return sparks.stage(
        boot_flags=sparks.everywhere("cat /proc/cmdline"),
        version=fleet.version(),
        environment=sparks.on("spark-3", f"tr '\\0' '\\n' < /proc/{fleet.pids()[2]}/environ"),
        writable=sparks.on("spark-1", f"{as_the_rank_sees} find '{ROOT}' -maxdepth 1 -writable"),
        firewalls=sparks.everywhere("nft list table inet sparkfleet"),
    )


@pytest.fixture
def fleet(sparks, served):
    sparks.at(served)
    sparks.lab.each(lambda host: restamp(sparks.lab, host.name, ROOT))
    fleet = Fleet(sparks.lab)
    wait_until(lambda: fleet.watch().get("phase") == "serving")
    return fleet


def test_a_drifted_lab_hears_every_problem_at_once_and_nothing_changes(sparks, stock):
    sparks.at(stock)
    boot_with(sparks, "spark-2", KHO_KERNEL, DRIVER)
    boot_with(sparks, "spark-3", "6.11.0-1016-nvidia", OLD_DRIVER)
    sparks.on("spark-4", "echo '4242, 9000, /usr/local/bin/ollama' > /run/spark/apps")
    sparks.on(
        "spark-4", "printf 'MemTotal: 127600000 kB\\nMemAvailable: 41943040 kB\\n' > /run/spark/meminfo"
    )
    sparks.on("spark-1", "systemd-run --unit=squatter python3 -m http.server --bind 127.0.0.1 8000")
    wait_until(lambda: ":8000" in sparks.on("spark-1", "ss -ltn"))
    sparks.lab.cut("spark-1", *P0)
    output = sparks.deploy(script="deploys/serve.py", ok=False)
    problems = output.partition("Nothing was changed, because:")[2]
    found = re.findall(r"^ *(spark-\d)?.*\[check: (\S+)\]$", problems, re.MULTILINE)
    assert sorted(found) == [
        ("", "drift"),
        ("", "drift"),
        ("spark-1", "cable"),
        ("spark-1", "port"),
        ("spark-2", "kho"),
        ("spark-4", "gpu-busy"),
        ("spark-4", "memory"),
    ], output
    assert "put `--gpu-memory-utilization 0.26` in sparkfleet_engine_args" in problems
    assert sparks.everywhere(f"ls '{ROOT}' /etc/netplan 2>/dev/null | grep -c -v : || true") == ["0"] * 4


def test_a_library_in_a_closed_home_is_refused_before_the_service_user_exists(sparks, stock):
    sparks.at(stock)
    sparks.everywhere(f"cp {NCCL} /home/spark")
    sparks.on("spark-2", "chmod 750 /home/spark && ! id sparkfleet")
    output = sparks.deploy(ok=False, nccl_library="/home/spark/libnccl.so.2")
    [problem] = re.findall(r"^ *(.*)\[check: access\]$", output, re.MULTILINE)
    assert problem.startswith("spark-2: the user sparkfleet cannot read sparkfleet_nccl_library")
    assert "sudo chmod o+x /home/spark" in problem


def test_stock_hosts_keep_their_driver_their_repository_and_a_working_netplan(theirs):
    assert THEIRS not in theirs.said
    assert theirs.after == theirs.before
    assert len(theirs.held) == 4
    assert theirs.compaction == "0"


def test_addresses_that_do_not_come_up_are_undone(sparks, theirs):
    sparks.at(theirs)
    for host, manager in zip(HOSTS, ["nmcli", "networkctl"] * 2, strict=True):
        sparks.on(host, f"cat > /usr/local/bin/{manager}; chmod +x /usr/local/bin/{manager}", input=FAIL_ONCE)
    sparks.on("spark-4", f"ip address add 192.168.99.1/24 dev {P1[0]}")
    folders = "/etc/netplan /run/systemd/network /run/NetworkManager/system-connections"
    listing = f"find {folders} -name '*.*' -type f -printf '%p %m %g ' -exec sha256sum {{}} ';' | sort"

    def configuration():
        return sparks.everywhere(listing), [sparks.addresses(host) for host in HOSTS]

    before = configuration()
    output = sparks.deploy(ok=False, fabric_replace=True)
    assert "old ones were put back" in output
    assert "the manager gave up" in output
    assert configuration() == before


def test_their_wrong_mtu_is_reported_and_replaced_only_when_told_to(ours):
    assert f"spark-2: {P0[0]} has MTU 1500, not 9000" in ours.refusal
    assert ours.management_after == ours.management_before
    assert ours.files == ["40-cx7.yaml.replaced 99-sparkfleet.yaml"] * 4
    forward, back = (
        [(P1[0], "10.200.4.3/24"), (P1[1], "10.200.5.3/24")],
        [(P0[0], "10.200.2.3/24"), (P0[1], "10.200.3.3/24")],
    )
    assert ours.addresses == sorted(forward + back)


def test_a_file_that_netplan_refuses_stops_the_change(sparks, ours):
    sparks.at(ours)
    before = sparks.addresses("spark-2")
    sparks.write("spark-2", "/etc/netplan/10-typo.yaml", "network:\n  version: 2\n  ethernet: hunter2\n")
    sparks.on("spark-2", f"ip link set {P0[0]} mtu 1500")
    output = sparks.deploy(ok=False)
    assert "spark-2: netplan refuses this host's files" in output
    assert "/etc/netplan/10-typo.yaml:3:3: Error in network definition: unknown key 'ethernet'" in output
    assert "hunter2" not in output
    assert sparks.addresses("spark-2") == before


def test_what_was_set_with_ip_alone_lasts_through_a_reboot(sparks, stock):
    """spark-1 and spark-2 have addresses in no file. The others have them in one that gives no MTU."""
    sparks.at(stock)
    for host in HOSTS:
        if host in HOSTS[2:]:
            configure_by_hand(sparks, host, mtu=1500)
            sparks.on(host, f"sed -i 's/, mtu: 1500//' {THEIRS}")
        for port, address in their_addresses(host).items():
            if host == "spark-1":
                sparks.on(host, f"nmcli device disconnect {port}", check=False)
            sparks.on(host, f"ip link set {port} mtu 9000 up && ip address replace {address} dev {port}")
    assert "a reboot would lose it" in sparks.deploy()
    sparks.lab.reboot(*HOSTS)
    wanted = [sorted(their_addresses(host).items()) for host in HOSTS]
    wait_until(lambda: [sparks.addresses(host) for host in HOSTS] == wanted)
    assert "No changes." in sparks.deploy()


def test_a_cluster_whose_addresses_no_file_held_serves_again_after_a_reboot(sparks, fleet):
    sparks.everywhere("rm /etc/netplan/99-sparkfleet.yaml")
    sparks.lab.reboot("spark-2")
    assert "spark-2 lost them" in sparks.deploy(script="deploys/serve.py")
    assert fleet.request()


def test_it_sets_the_flags_of_both_kernels_reboots_and_serves_over_the_ring(served):
    assert all(LOOPING_KERNEL in flags and "=power_wrap_init" in flags for flags in served.boot_flags)
    assert all("kho=off" in flags for flags in served.boot_flags)
    assert served.version == "1.0"
    variables = dict(line.split("=", 1) for line in served.environment.splitlines())
    assert variables["NCCL_IB_HCA"] == "=rocep1s0f0,rocep1s0f1,roceP2p1s0f0,roceP2p1s0f1"
    assert (variables["VLLM_HOST_IP"], variables["GLOO_SOCKET_IFNAME"]) == ("10.77.0.13", "eth0")
    assert (variables["NCCL_ALGO"], variables["VLLM_NCCL_SO_PATH"]) == ("Ring", NCCL)


def test_under_usr_local_a_rank_can_write_its_cache_and_nothing_else(served):
    assert served.writable == f"{ROOT}/cache"


def test_only_rank_0_closes_the_master_port(served):
    closed = ["29501" in rules for rules in served.firewalls]
    assert closed == [True, False, False, False]


def test_needrestart_leaves_the_ranks_alone_also_on_a_cluster_that_lacked_the_override(sparks, fleet):
    def to_restart():
        listing = sparks.on("spark-4", "needrestart -l -r l -u NeedRestart::UI::stdio 2>&1")
        return listing.partition("being deferred")[0]

    pids = fleet.pids()
    sparks.lab.install("spark-4", "needrestart")
    update = 'cp "$library" /usr/lib/new && mv /usr/lib/new "$library"'
    sparks.on("spark-4", f"library=$(realpath /usr/lib/*/libm.so.6) && {update}")
    sparks.on("spark-4", "rm /etc/needrestart/conf.d/sparkfleet.conf")
    assert "sparkfleet-serve" in to_restart()
    sparks.deploy(script="deploys/serve.py")
    assert "sparkfleet-serve" not in to_restart()
    assert fleet.pids() == pids


def test_beside_our_own_ranks_a_second_run_changes_nothing_and_status_is_clean(sparks, fleet):
    pid = fleet.pids()[0]
    sparks.on("spark-1", f"echo '{pid}, 92160, VLLM::Worker' > /run/spark/apps")
    sparks.on(
        "spark-1", "printf 'MemTotal: 127600000 kB\\nMemAvailable: 29000000 kB\\n' > /run/spark/meminfo"
    )
    assert "No changes." in sparks.deploy(script="deploys/serve.py")
    table = sparks.deploy(script="deploys/status.py")
    assert len(re.findall(rf"^spark-\d .* {DRIVER} .* ring 200G\+200G ", table, re.MULTILINE)) == 4, table


def test_status_names_a_port_at_mtu_1500_and_a_watchdog_without_its_driver(sparks, fleet):
    sparks.on("spark-2", f"ip link set {P0[0]} mtu 1500")
    sparks.on("spark-3", f"rmdir {WATCHDOG}/driver")
    sparks.on("spark-4", f"rmdir {WATCHDOG}/driver && touch /etc/spark-lacks-sbsa_gwdt")
    table = sparks.deploy(script="deploys/status.py", ok=False)
    assert re.findall(r"^(spark-\d) .* ring 200G\+200G !", table, re.MULTILINE) == ["spark-2"], table
    assert f"fabric on spark-2: {P0[0]} has MTU 1500, not 9000" in table
    assert "spark-3: load sbsa_gwdt now and at every boot" in table
    assert re.search(r"spark-4: the firmware's watchdog .* not found .*\[check: sbsa-watchdog\]", table)
