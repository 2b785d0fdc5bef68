"""Metrics and the user's command on two hosts, under real systemd and nftables, through the deploys."""

import json
import subprocess
import sys

import pytest

from tests.monitoring.programs import promtool
from tests.sandbox.lab import wait_until
from tests.serving.fleet import standin_fleet

HOSTS = ("spark-1", "spark-2")
API_KEY, METRICS_KEY, TOKEN = "the-api-key-0451", "the-metrics-key-0451", "the-webhook-token-0451"
COMMAND = f"""\
: {TOKEN}
echo "$SPARKFLEET_EVENT $SPARKFLEET_CLUSTER $SPARKFLEET_HOST $(id -un): $SPARKFLEET_REASON" >> /var/tmp/told
sync /var/tmp/told
"""
GET = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], timeout=30)
connection.request("GET", sys.argv[2], headers={"Authorization": f"Bearer {sys.argv[3]}"})
response = connection.getresponse()
print(response.status, response.read().decode(), end="")
"""


@pytest.fixture(scope="module")
def fleet(new_module_lab, tmp_path_factory):
    fleet = standin_fleet(new_module_lab, tmp_path_factory.mktemp("stack"), hosts=2)
    fleet.use(api_key=API_KEY, api_host="0.0.0.0", metrics_key=METRICS_KEY, notify_command=COMMAND)
    fleet.first_output = fleet.deploy("serve").stdout
    return fleet


def get(fleet, host, path="/metrics", key=METRICS_KEY, port=29511):
    """From the controller, which is no peer of the ranks. Returns the status and the text."""
    address = f"{fleet.lab.host(host).address}:{port}"
    status, _, text = fleet.lab.run(sys.executable, "-c", GET, address, path, key).stdout.partition(" ")
    return int(status), text


def told(fleet, host):
    return fleet.lab.on(host, "cat /var/tmp/told", check=False).stdout.splitlines()


def last_event(fleet, host):
    text = fleet.lab.on(host, f"cat {fleet.root}/monitoring/notice.json", check=False).stdout
    return text and json.loads(text)["event"]


def test_the_key_opens_our_metrics_and_the_engines_and_nothing_else(fleet):
    for host in HOSTS:
        wait_until(lambda host=host: "sparkfleet_watchdog_up 1" in get(fleet, host)[1].splitlines())
    head, worker = (get(fleet, host)[1] for host in HOSTS)
    for page in (head, worker):
        promtool("check", "metrics", input=page)
        assert f'sparkfleet_launch_info{{release="{fleet.state()["current"]["release"]}"' in page
        assert "sparkfleet_rank_running 1" in page.splitlines()
    assert 'sparkfleet_phase{phase="serving"} 1' in head and "sparkfleet_phase" not in worker
    assert 'sparkfleet_link_up{address="10.78.0.12"} 1' in worker
    assert "vllm:generation_tokens_total" in get(fleet, "spark-1", "/metrics/vllm")[1]
    assert get(fleet, "spark-2", "/metrics/vllm") == (200, "")

    assert get(fleet, "spark-1", key=API_KEY)[0] == 401
    assert get(fleet, "spark-1", "/v1/models", port=8000)[0] == 401
    assert get(fleet, "spark-1", "/v1/models", key=API_KEY, port=8000)[0] == 200
    process = "cat /proc/$(systemctl show --property=MainPID --value sparkfleet-metrics)/status"
    status = fleet.lab.on("spark-1", process).stdout
    assert "Uid:\t0\t" not in status and "CapBnd:\t0000000000000000" in status


def test_a_worker_tells_of_rank_0s_death_and_rank_0_of_its_return(fleet):
    wait_until(lambda: last_event(fleet, "spark-2") == "up")
    head = fleet.lab.host("spark-1")
    head.power_off()
    wait_until(lambda: last_event(fleet, "spark-2") == "down", timeout=120)
    assert "sparkfleet_rank_running 0" in get(fleet, "spark-2")[1]
    fleet.lab.start([head])
    wait_until(lambda: last_event(fleet, "spark-2") == "up", timeout=120)
    assert told(fleet, "spark-2") == ["down lab spark-2 nobody: rank 0 cannot be reached from this node"]
    assert told(fleet, "spark-1") == ["up lab spark-1 nobody: all ranks serve"]

    stored = fleet.lab.on("spark-2", f"journalctl --output=cat; cat {fleet.root}/state.json").stdout
    assert "sparkfleet_notify_command ran for the event down" in stored
    for secret in (TOKEN, METRICS_KEY):
        assert secret not in stored + fleet.first_output


def test_mistakes_are_refused_in_the_plan(fleet):
    fleet.lab.on("spark-2", "systemd-run --unit=other python3 -m http.server --bind 127.0.0.1 9100")
    wait_until(lambda: fleet.lab.on("spark-2", "ss -Hltn sport = 9100").stdout)
    mistakes = {"metrics_port": 9100, "metrics_host": "10.77.0.11", "notify_command": f"echo '{TOKEN}"}
    done = fleet.deploy("serve", check=False, **mistakes)
    assert done.returncode and TOKEN not in done.stdout
    assert "port 9100 is taken by python3" in done.stdout
    assert "spark-2: does not have 10.77.0.11, its sparkfleet_metrics_host" in done.stdout
    assert "bash cannot parse sparkfleet_notify_command" in done.stdout
    assert get(fleet, "spark-1")[0] == 200


def test_drift_is_mended_and_all_is_taken_away_without_a_restart(fleet):
    pids = fleet.pids(HOSTS)
    fleet.lab.on("spark-2", "systemctl stop sparkfleet-metrics")
    status = fleet.deploy("status", "--json", check=False, stderr=subprocess.PIPE)
    [drift] = json.loads(status.stdout)["clusters"][0]["drift"]
    assert "spark-2" in drift and "enable and start sparkfleet-metrics.service" in drift

    fleet.deploy("serve", metrics_key="another-key-0451")
    assert [get(fleet, "spark-2", key=key)[0] for key in (METRICS_KEY, "another-key-0451")] == [401, 200]

    fleet.deploy("serve", metrics_key="", notify_command="")
    left = (
        f"find /etc {fleet.root} -maxdepth 4 | grep -E 'sparkfleet-metrics|metrics-key|notify-c|/monitoring'"
    )
    for host in HOSTS:
        assert fleet.lab.on(host, f"{left}; ss -Hltn sport = 29511").stdout == ""
    assert fleet.pids(HOSTS) == pids
