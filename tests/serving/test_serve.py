"""serve.py and stop.py, from bare hosts."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from tests.sandbox.lab import wait_until
from tests.serving.fleet import PAIR, standin_fleet

ROOT = """/srv/it's "a" 100%n $HOME root"""
NAME = """glm "5" $USER %i; it's"""
KEY, TOKEN = "key-5f2c0a9d81", "hf_token77c1e0b3"
SNAPSHOT = "find /etc /opt /srv /usr /var/lib/dpkg -xdev -printf '%p %T@\\n' | sha256sum"
# pyinfra's server.reboot waits for the uptime to fall, which the sandbox's hosts share with this machine.
OWN_OPERATIONS = """
import time

from pyinfra import host
from pyinfra.operations import files, python

def reboot():
    host.run_shell_command("touch /run/old-boot; (sleep 0.5; systemctl reboot) >/dev/null 2>&1 &", _sudo=True)
    for _ in range(180):
        host.disconnect()
        time.sleep(1)
        host.connect(show_errors=False)
        if host.connected and host.run_shell_command("test ! -e /run/old-boot")[0]:
            return
    raise TimeoutError

if host.name == "spark-1":
    files.line(path="/etc/systemd/system/sparkfleet-serve.service", line="# Mine.", _sudo=True)
if host.name == "spark-2":
    python.call(function=reboot)
"""


@pytest.fixture(scope="module")
def first(new_module_lab, tmp_path_factory):
    """What bare hosts make of a dry run, declined runs and failing runs, and then of their first start."""
    fleet = standin_fleet(new_module_lab, tmp_path_factory.mktemp("stacks"), ROOT)
    first = SimpleNamespace(fleet=fleet)
    first.disk_before = fleet.lab.on("spark-2", SNAPSHOT).stdout
    first.plan = fleet.deploy("serve", "--dry").stdout
    first.declined = [fleet.deploy("serve", ask=answer, check=False) for answer in ("n\n", "")]
    first.disk_after = fleet.lab.on("spark-2", SNAPSHOT).stdout

    fleet.lab.on("spark-2", "sh", "-c", 'mkdir -p "$0" && touch "$0/.sparkfleet-root" "$0/releases"', ROOT)
    first.failed = {
        "confirmed": (fleet.deploy("serve", check=False, ask="y\n"), fleet.pids()),
        "no-wait": (fleet.deploy("serve", "--no-wait", check=False), fleet.pids()),
    }
    fleet.lab.on("spark-2", "rm", f"{ROOT}/releases")

    fleet.use(served_name=NAME, engine_env={"GREETING": NAME}, hang_timeout=60)
    first.said = fleet.deploy("serve").stdout
    fleet.save()
    return first


@pytest.fixture
def fleet(first):
    return first.fleet.reset()


def test_a_dry_run_and_a_declined_one_write_nothing(first):
    for expected in ("install nftables, rsync", "build release", "MiB", "start small-model with vllm 1.0"):
        assert expected in first.plan
    for declined in first.declined:
        assert (declined.returncode, "Traceback" in declined.stdout) == (1, False)
    assert first.disk_after == first.disk_before


@pytest.mark.parametrize("how", ["confirmed", "no-wait"])
def test_one_failing_node_keeps_all_from_starting(first, how):
    failed, pids = first.failed[how]
    assert failed.returncode == 1
    assert "Release failed:\nspark-2:" in failed.stdout
    assert "Traceback" not in failed.stdout
    assert pids == [0, 0]


def test_it_serves_with_odd_names_as_text(fleet, first):
    assert "at http://127.0.0.1:8000/v1 on spark-1" in first.said
    assert fleet.version() == "1.0"
    pid = fleet.pids()[1]
    assert f"--served-model-name={NAME}" in fleet.lab.on("spark-2", f"cat /proc/{pid}/cmdline").stdout.split(
        "\0"
    )
    environment = fleet.lab.on("spark-2", f"cat /proc/{pid}/environ").stdout.split("\0")
    assert {f"GREETING={NAME}", "VLLM_HOST_IP=10.78.0.12", "GLOO_SOCKET_IFNAME=fabric0"} <= set(environment)


def test_a_second_run_changes_nothing_and_asks_nothing(fleet):
    before, pids = fleet.lab.on("spark-1", SNAPSHOT).stdout, fleet.pids()
    again = fleet.deploy("serve", ask="").stdout
    assert "No changes." in again
    assert "curl http://127.0.0.1:8000" in again
    assert (fleet.lab.on("spark-1", SNAPSHOT).stdout, fleet.pids()) == (before, pids)


def test_watchdog_settings_and_a_new_agent_restart_no_rank(fleet):
    pids = fleet.pids()
    fleet.lab.on("spark-1", "sh", "-c", 'echo >> "$0/agent.pyz"', ROOT)
    fleet.use(hang_timeout=61)
    assert "sparkfleet_hang_timeout: 60 -> 61" in fleet.deploy("serve").stdout
    fleet.lab.on("spark-2", "systemctl disable --now sparkfleet-watch")
    fleet.deploy("serve")
    assert fleet.lab.on("spark-2", "systemctl is-enabled sparkfleet-watch").stdout == "enabled\n"
    assert (fleet.pids(), fleet.version()) == (pids, "1.0")


def test_secrets_reach_no_output_and_no_command_line(fleet):
    fleet.use(api_host="0.0.0.0", api_key=KEY, hub_token=TOKEN, engine_env={"MY_TOKEN": "t0p-s3cret"})
    seen = ""
    with ThreadPoolExecutor() as pool:
        deploy = pool.submit(fleet.deploy, "serve", "-vv", "--diff", "--debug")
        while not deploy.done():
            seen += fleet.lab.run("ps", "-eww", "-o", "args").stdout  # the hosts' processes are among these
    printed = deploy.result().stdout
    assert "--node-rank=1" in seen
    assert "variable added: MY_TOKEN=****" in printed
    for name, flags in (
        ("status", []),
        ("upgrade", ["--dry"]),
        ("rollback", ["--dry"]),
        ("sync", []),
        ("patch", []),
    ):
        printed += fleet.deploy(name, "-vv", "--diff", "--debug", *flags).stdout
    printed += fleet.deploy("provision", "-vv", "--diff", "--debug").stdout
    printed += fleet.deploy("stop", "-vv", "--diff", "--debug", "--dry").stdout
    journal = fleet.lab.on("spark-1", "journalctl").stdout
    for secret in (KEY, TOKEN, "t0p-s3cret"):
        assert secret not in printed + seen + journal


def test_strangers_reach_only_ssh_and_the_api_and_need_its_key(fleet):
    def status(*options):
        url = "http://10.77.0.11:8000/invocations"
        return fleet.lab.run(
            "curl", "-so/dev/null", "-w%{http_code}", "--json", '{"max_tokens": 1}', *options, url
        ).stdout

    def connects(run, address, port):
        return not run("timeout", "1", "bash", "-c", f"</dev/tcp/{address}/{port}", check=False).returncode

    fleet.deploy("serve", api_host="0.0.0.0", api_key=KEY)
    assert (status(), status("-HAuthorization: Bearer wrong")) == ("401", "401")
    assert status(f"-HAuthorization: Bearer {KEY}") == "200"
    listening = fleet.lab.on("spark-2", "ss -Hltn4 sport != 22 and sport != 29510").stdout
    rank_port = listening.split()[3].removeprefix("0.0.0.0:")
    for peer, number, port in (("spark-2", 1, 29501), ("spark-1", 2, rank_port)):
        assert connects(partial(fleet.lab.on, peer), f"10.78.0.1{number}", port)
        assert not connects(fleet.lab.run, f"10.77.0.1{number}", port)
    assert connects(fleet.lab.run, "10.77.0.12", 22)
    fleet.lab.on("spark-2", "nft delete table inet sparkfleet")
    assert connects(fleet.lab.run, "10.77.0.12", rank_port), (
        "it was not our rule that kept the controller out"
    )


def test_a_stop_lasts_through_a_reboot_until_serve_runs(fleet):
    fleet.deploy("stop")
    assert fleet.pids() == [0, 0]
    fleet.lab.reboot(*PAIR)
    assert "stays so" in fleet.deploy("upgrade").stdout
    wait_until(
        lambda: fleet.lab.on("spark-1", "systemctl is-active sparkfleet-watch", check=False).returncode == 0
    )
    assert fleet.pids() == [0, 0]
    fleet.deploy("serve")
    assert fleet.version() == "1.0"


def test_stop_serve_and_status_in_one_run_end_serving(fleet):
    before = fleet.pids()
    said = fleet.lab.deploy("deploys/stop.py", "deploys/serve.py", "deploys/status.py", "-y", "-v").stdout
    assert said.index("stop serving") < said.index("start small-model") < said.index("tokens/s")
    assert re.search(r"\[spark-2\] serving\.control\.stop_rank took \d+ ms", said)
    assert not set(fleet.pids()) & {0, *before}
    assert fleet.version() == "1.0"


def test_serve_sees_what_an_own_operation_has_done_even_a_reboot(fleet, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_OPERATIONS)
    files = (tmp_path / "mine.py", "deploys/serve.py")
    said = fleet.lab.deploy(*files, input="y\ny\n").stdout
    assert said.count("Make these changes?") == 2
    assert "spark-1: write sparkfleet-serve.service" in said
    assert fleet.version() == "1.0"


def test_the_json_of_a_dry_run_holds_the_diff(fleet):
    printed = fleet.deploy("serve", "--dry", "--json", stderr=subprocess.PIPE, hang_timeout=77).stdout
    [deploy] = json.loads(printed)["sparkfleet"]["deploys"]
    [change] = [change for step in deploy["steps"] for change in step["changes"]]
    assert change["hosts"] == list(PAIR)
    assert "sparkfleet_hang_timeout: 60 -> 77" in change["diff"]
