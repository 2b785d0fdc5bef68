"""deploys/report.py on four simulated Sparks: bare, serving, and then broken. The tests run in order."""

import json
from ipaddress import IPv4Interface, IPv6Address

import pytest

from sparkfleet_runtime.node.process import TIMED_OUT
from tests.report import plants
from tests.report.replay import Replay
from tests.report.support import take_report
from tests.site.project import Project
from tests.spark.host.firmware import WATCHDOG
from tests.spark.repositories import DRIVER, KERNEL, KHO_KERNEL
from tests.spark.simulation import FIRMWARE, NCCL_NAMES, P0, P1, Sparks, ring

ROOT = "/opt/sparkfleet"
NCCL = "/opt/libnccl.so.2"
FILES = f"find {ROOT} /etc /run/sparkfleet -type f -printf '%p %T@\\n' | grep -v watch.json | sort"
# A container has no kernel log.
JOURNALCTL = """\
#!/bin/sh
case "$*" in
*--dmesg*--boot=0*) cat /planted/kernel ;;
*--dmesg*--boot=-1*) echo "sbsa-gwdt: the last words of the boot before" ;;
*) exec /usr/bin/journalctl "$@" ;;
esac
"""


@pytest.fixture(scope="module")
def sparks(new_module_lab, tmp_path_factory):
    sparks = Sparks(new_module_lab, tmp_path_factory.mktemp("sparks"), fabric=ring, dgx_os=True)
    sparks.everywhere(f"echo {NCCL_NAMES} > {NCCL}")
    sparks.lab.variables["sparkfleet_nccl_library"] = NCCL
    return sparks


@pytest.fixture(scope="module")
def bare(sparks):
    return take_report(sparks.lab, sparks.folder)


@pytest.fixture(scope="module")
def serving(sparks, bare):
    """With something private in every place."""
    sparks.on("spark-1", "mkdir -p /planted /etc/systemd/system/sparkfleet-serve.service.d")
    files = {
        "/planted/rank": "\n".join([*plants.STARTING, *plants.REQUESTS, ""]),
        "/planted/kernel": "\n".join(plants.KERNEL),
        "/etc/systemd/system/sparkfleet-serve.service.d/talk.conf": (
            "[Service]\nExecStartPost=/bin/cat /planted/rank\n"
        ),
    }
    for path, text in files.items():
        sparks.write("spark-1", path, text)
    sparks.lab.variables |= plants.SETTINGS
    sparks.deploy(script="deploys/serve.py")

    sparks.write("spark-1", "/usr/local/bin/journalctl", JOURNALCTL)
    sparks.write("spark-1", "/etc/netplan/50-wifi.yaml", plants.WIFI)
    sparks.write("spark-1", f"{ROOT}/logs/build-fusions-0123456789ab.log", "\n".join(plants.BUILD))
    sparks.on(
        "spark-1",
        f"""
        set -e
        chmod +x /usr/local/bin/journalctl
        useradd --comment 'Bilbo Baggins' bilbo && useradd nvidia
        echo '127.0.1.1 {plants.HOSTNAME}' >> /etc/hosts && hostname {plants.HOSTNAME}
        echo 'DGX_SERIAL_NUMBER="{plants.SERIAL}"' >> /etc/dgx-release
        systemd-run --unit=sparkfleet-later --wait sh -c 'echo "made on $(cat /etc/machine-id)"; sleep 0.5'
        """,
    )
    return sparks


def private_words(sparks):
    words = [*plants.IN_SETTINGS, *plants.IN_REQUESTS, *plants.IN_LOGS, "spark-1", "spark-2", "10.77.0."]
    words += sparks.everywhere("cat /etc/machine-id")
    for listing in sparks.everywhere("ip -json address"):
        for link in json.loads(listing)[1:]:
            words.append(link["address"])
            for address in (entry["local"] for entry in link["addr_info"]):
                words.append(address)
                if "." in address:
                    words.append(IPv6Address(f"::ffff:{address}").packed.hex(":", 2))
    return [*words, str(sparks.folder)]


def test_hosts_that_were_never_deployed_to_are_described(bare):
    assert bare.data["gaps"] == [] and bare.data["mistakes"] == []
    for host in bare.hosts:
        assert host["hardware"]["kernel"] == KERNEL
        assert host["hardware"]["dgx_release"]["DGX_OTA_VERSION"] == "7.5.0"
        assert host["hardware"]["packages"]["nvidia-driver-580-open"].startswith(DRIVER)
        verdicts = [host["checks"][name] for name in ("driver", "kho", "mtu", "flags", "engine")]
        assert verdicts == ["passed", "passed", "not run", "not run", "skipped"]
        assert host["records"] == {} and host["pending_changes"]
    assert bare.hosts[0]["fabric"]["cables"] == {"p0": ["host-2 p1"], "p1": ["host-4 p0"]}


def test_nothing_private_gets_into_it_and_the_rest_stays_legible(serving):
    before = serving.everywhere(FILES)
    report = take_report(serving.lab, serving.folder)
    assert serving.everywhere(FILES) == before
    assert report.leaks(private_words(serving)) == []
    assert report.data["gaps"] == [] and report.with_verdict("failed") == [[], [], [], []]
    assert "spark-1 is host-1" in report.output

    head, second, *_ = report.hosts
    assert {"flags", "mtu", "ping", "rdma", "gpu-busy"} <= set(report.with_verdict("passed")[0])
    launch = head["records"]["state.json"]["current"]
    assert "--max-num-seqs 7" in launch["args"]
    assert (launch["env"]["NCCL_DEBUG"], launch["env"]["UPLOAD_TO"]) == ("WARN", "****")
    logs = {name: "\n".join(lines) for name, lines in head["logs"].items()}
    for name, kept in [
        ("sparkfleet-serve.service", "host-1:315:315 [0] NCCL INFO NET/IB : Using [0]rocep1s0f1"),
        ("sparkfleet-serve.service", "CUDA error: an illegal memory access"),
        ("sparkfleet-watch.service", "cluster serving"),
        ("sparkfleet-later.service", "made on id-"),
        ("kernel", "firmware version: 28.45.4028"),
        ("kernel, previous boot", "last words"),
        ("logs/build-fusions-0123456789ab.log", plants.BUILD[0]),
        (
            "logs/build-fusions-0123456789ab.log",
            "nvidia-smi and /usr/lib/nvidia are as they were on this spark",
        ),
    ]:
        assert kept in logs[name]

    ours, theirs = (
        {p["name"]: p["addresses"][0] for p in host["fabric"]["ports"]} for host in (head, second)
    )
    assert IPv4Interface(ours[P0[0]]).network == IPv4Interface(theirs[P1[0]]).network
    assert IPv4Interface(ours[P0[0]]).network != IPv4Interface(ours[P0[1]]).network


def test_a_closed_vault_and_a_role_that_raises_leak_nothing(serving, tmp_path):
    """The controller then knows none of the secrets."""
    vault = serving.lab.folder / "group_vars/sparks.yml"
    vault.parent.mkdir(exist_ok=True)
    vault.write_text(Project(tmp_path).encrypted(json.dumps(plants.SETTINGS)))
    bug = "from sparkfleet.system import role\nrole.bundle_digest = lambda: {}['/home/bilbo']\n"
    (tmp_path / "config.py").write_text(bug)
    for name in plants.SETTINGS:
        del serving.lab.variables[name]
    try:
        report = take_report(serving.lab, tmp_path)
    finally:
        vault.unlink()
        serving.lab.variables |= plants.SETTINGS
    assert report.leaks([*private_words(serving), str(tmp_path)]) == []
    assert "vault" in report.data["mistakes"][0]
    assert "The role System" in report.data["gaps"][0] and "KeyError" in report.data["gaps"][0]
    assert report.hosts[0]["checks"]["mtu"] == "passed"
    assert "the key is ****, uploads use ****" in report.text


@pytest.fixture(scope="module")
def broken(serving):
    module = f"/usr/lib/modules/{KHO_KERNEL}"
    serving.on(
        "spark-2",
        f"""
        set -e
        touch /boot/vmlinuz-{KHO_KERNEL} && mkdir -p {module} && echo {DRIVER} > {module}/nvidia.ko
        python3 {FIRMWARE} boot && python3 {FIRMWARE} slow-down {P0[0]}
        echo '4711, 9000, /home/bilbo/bin/ollama' > /run/spark/apps
        """,
    )
    serving.on("spark-3", "echo ' 550.1 ' > /run/spark/driver/nvidia/version")
    serving.set_switch_mtu("spark-3", 1500)
    serving.on("spark-3", f"touch /etc/spark-lacks-sbsa_gwdt && rmdir {WATCHDOG}/driver")
    serving.on("spark-1", f"truncate --size=-60 {ROOT}/state.json {ROOT}/state.spare.json")
    serving.on("spark-1", f"echo 'RuntimeError: no kernel image' > {ROOT}/logs/check-flags.log")
    return take_report(serving.lab, serving.folder)


def test_faults_and_damage_are_on_record(serving, broken):
    assert broken.with_verdict("failed") == [
        ["drift", "flags"],
        ["drift", "gpu-busy", "kho", "link-speed", "mtu"],
        ["drift", "driver", "mtu", "sbsa-watchdog"],
        ["drift", "mtu"],
    ]
    assert "Driver/library version mismatch" in broken.hosts[2]["check_details"]["driver"]
    assert broken.hosts[0]["records"]["state.json"].startswith("damaged")
    assert broken.leaks(private_words(serving)) == []


# It ends the agent that has called it, as a crash of the host would.
DIES = '#!/bin/sh\nkill -9 "$PPID"\n'
# It ends at once as one that has hung does after 20 s. tests/preflight/test_gpu.py waits for a real one.
HANGS = f"#!/bin/sh\necho >> /run/hangs\nexit {TIMED_OUT}\n"


def test_a_host_that_dies_or_hangs_meanwhile_costs_only_its_own_part(serving, broken):
    serving.write("spark-2", "/usr/bin/nvidia-smi", DIES)
    serving.write("spark-3", "/usr/bin/nvidia-smi", HANGS)
    report = take_report(serving.lab, serving.folder)
    assert [bool(host["unreachable"]) for host in report.hosts] == [False, True, False, False]
    assert "sparkfleet-watch.service" in report.hosts[1]["logs"]
    assert report.hosts[0]["checks"]["driver"] == "passed"
    assert {answer["status"] for answer in report.hosts[2]["hardware"]["nvidia_smi"].values()} == {TIMED_OUT}
    assert serving.on("spark-3", "wc -l < /run/hangs") == "1"
    assert "driver" in report.with_verdict("failed")[2]

    serving.on("spark-3", "rm /usr/bin/nvidia-smi")
    status = serving.deploy(script="deploys/status.py", ok=False)
    rows = {line.split()[0]: line for line in status.splitlines() if line.startswith("spark-")}
    assert "unreachable" in rows["spark-2"] and "unreachable" not in rows["spark-3"]


def test_a_replay_has_the_same_hardware_and_fails_the_same_checks(sparks, broken, new_lab, tmp_path):
    sparks.lab.each(lambda host: host.power_off())
    replay = Replay(new_lab, tmp_path, broken.path)
    again = take_report(replay.lab, tmp_path)
    of_the_hosts = [[name for name in failed if name != "flags"] for failed in broken.with_verdict("failed")]
    assert again.with_verdict("failed") == of_the_hosts
    for theirs, ours in zip(broken.hosts, again.hosts, strict=True):
        for part in ("os_release", "dgx_release", "kernel", "kernel_flags", "memory", "nvidia_smi", "held"):
            assert ours["hardware"][part] == theirs["hardware"][part]
        assert ours["fabric"]["cables"] == theirs["fabric"]["cables"]
    recorded = sorted((port["name"], port["addresses"][0]) for port in broken.hosts[1]["fabric"]["ports"])
    assert replay.addresses("spark-2") == recorded
    assert "[check: link-speed]" in replay.deploy(ok=False)
