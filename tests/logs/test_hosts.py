"""logs.py on two hosts with real systemd and journald. The tests run in order, and each adds to the story."""

import json
import signal
import subprocess

import pytest

from tests.sandbox.lab import wait_until
from tests.serving.fleet import standin_fleet

HOSTS = ("spark-1", "spark-2")
KEY = "correct-horse-battery"
# A reload then prints a file, as the rank's unit.
SPEAKING = """
cd /etc/systemd/system
mkdir sparkfleet-serve.service.d
printf '[Service]\\nExecReload=/bin/cat /run/said\\n' > sparkfleet-serve.service.d/say.conf
systemctl daemon-reload
"""


@pytest.fixture(scope="module")
def fleet(new_module_lab, tmp_path_factory):
    fleet = standin_fleet(new_module_lab, tmp_path_factory.mktemp("logs"), hosts=2)
    # A busy machine must not look like a failure.
    fleet.use(hang_timeout=600)
    fleet.deploy("serve", api_key=KEY)
    for host in HOSTS:
        fleet.lab.on(host, SPEAKING)
    return fleet


def logs(fleet, *args, **options):
    data = [f"--data=sparkfleet_logs_{name}={value}" for name, value in options.items()]
    return fleet.deploy("logs", *args, *data, ask="", stderr=subprocess.PIPE)


def failure(fleet):
    return json.loads(logs(fleet, "--json", failure="true").stdout)["failure"]


def say(fleet, host, text):
    """Returns once the journal has its first word."""
    fleet.lab.on(host, "umask 022; cat > /run/said; systemctl reload sparkfleet-serve", input=f"{text} END\n")
    journal = "journalctl -a -o cat -u sparkfleet-serve"
    wait_until(lambda: text.split()[0] in fleet.lab.on(host, journal).stdout)


def test_lines_are_merged_masked_and_harmless(fleet):
    say(fleet, "spark-2", "first \x1b[31mred\x1b[0m \x1b]0;title\x07")
    say(fleet, "spark-1", f"second with {KEY}")
    say(fleet, "spark-2", "third")
    lines = logs(fleet).stdout.splitlines()
    assert [line[24:] for line in lines if line.endswith("END")] == [
        r"spark-2 rank     | first red \x1b]0;title\x07 END",
        "spark-1 rank     | second with **** END",
        "spark-2 rank     | third END",
    ]
    assert {tuple(line.split()[2:4]) for line in lines} == {
        (host, unit) for host in HOSTS for unit in ("rank", "watchdog")
    }


def test_a_planned_stop_is_no_failure(fleet):
    fleet.deploy("stop")
    fleet.deploy("serve", api_key=KEY)
    assert logs(fleet, failure="true").stdout.startswith("lab: no failure in the logs since 20")


def test_a_killed_rank_is_found_after_the_cluster_has_healed(fleet):
    pids = fleet.pids(HOSTS)
    fleet.lab.on("spark-2", f"kill -SEGV {pids[1]}")
    fleet.await_restart(pids, hosts=HOSTS)
    found = failure(fleet)
    assert found["cause"]["host"] == "spark-2"
    assert "status=11/SEGV" in found["cause"]["text"]
    assert [line["text"] for line in found["watchdog"]] == ["rank 1 was ended by signal 11"]
    assert found["healed"]


def test_following_goes_through_a_power_cut_and_ends_on_ctrl_c(fleet):
    options = ["--json", "--data=sparkfleet_logs_follow=true", "--data=sparkfleet_logs_since=1h"]
    seen = []

    def read_until(text):
        while not seen or seen[-1]["text"] != text:
            seen.append(json.loads(following.stdout.readline()))

    with fleet.lab.start_deploy("deploys/logs.py", *options, stderr=subprocess.PIPE) as following:
        try:
            say(fleet, "spark-2", "before")
            read_until("before END")
            pids = fleet.pids(HOSTS)
            fleet.lab.host("spark-2").power_off()
            fleet.lab.start([fleet.lab.host("spark-2")])
            wait_until(lambda: fleet.pids(HOSTS)[0] != pids[0] and fleet.watch()["phase"] == "serving")
            say(fleet, "spark-2", "after")
            read_until("after END")
        finally:
            fleet.lab.signal(following, signal.SIGINT)
        errors = following.stderr.read()
    assert following.returncode == 130
    assert "spark-2 answers again." in errors
    assert "Traceback" not in errors and "Interrupted" not in errors

    journal = "journalctl -q -a -o cat -u sparkfleet-watch"
    followed = [line["text"] for line in seen if (line["host"], line["unit"]) == ("spark-2", "watchdog")]
    logged = fleet.lab.on("spark-2", journal).stdout.splitlines()
    assert followed == logged[: len(followed)]
    assert sum(line.startswith("Started") for line in followed) == 2
    left = "grep -l -e '[n]ode.agent' -e '^[j]ournalctl' /proc/[0-9]*/cmdline"
    for host in HOSTS:
        wait_until(lambda host=host: not fleet.lab.on(host, left, check=False).stdout)

    cause = failure(fleet)["cause"]
    assert cause["host"] == "spark-2"
    assert cause["text"].startswith("the node lost power")
