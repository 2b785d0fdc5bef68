"""deploys/logs.py under pyinfra's own command, in a lab whose vault is closed."""

import json
import subprocess
from datetime import UTC, datetime

import pytest

from tests.logs.story import failing, printed, serving, traceback
from tests.sandbox.lab import PROJECT
from tests.site.project import BIN, Project

START = datetime(2020, 6, 1, 12, 0, tzinfo=UTC).timestamp()
HOSTS = """
sparks:
  hosts:
    spark-1:
    spark-2:
    spark-3: {sparkfleet_cluster: other}
    spark-4: {sparkfleet_cluster: other}
  vars:
    sparkfleet_api_key: !vault "$ANSIBLE_VAULT;1.1;AES256\\n3030"
"""
STORY = "1.5 0 watch one\n2.5 1 60 two\n3.5 2 watch three\n4.5 0 50 four\n7200.5 1 60 five"
CALL = ("lab.py", str(PROJECT / "deploys/logs.py"))


@pytest.fixture
def lab(tmp_path, fork_server):
    lab = Project(tmp_path, fork_server)
    config = f"import sys\nsys.path.append({str(PROJECT)!r})\nfrom tests.logs import pretend\n"
    lab.write({"lab/hosts.yml": HOSTS, "config.py": config + "pretend.install(down=['spark-4'])\n"})
    tell(lab, STORY)
    return lab


def tell(lab, story):
    errors = {"spark-1": 3600, "spark-2": -90}
    lab.write({"nodes.json": json.dumps({"story": story, "start": START, "clock_errors": errors})})


def logs(lab, *args, **options):
    data = [f"--data=sparkfleet_logs_{name}={value}" for name, value in options.items()]
    return lab.run("pyinfra", *CALL, *args, *data)


def test_clusters_are_merged_whatever_their_clocks_and_a_lost_host_is_named(lab):
    done = logs(lab)
    assert done.returncode == 0, done.stderr
    assert [line[24:] for line in done.stdout.splitlines()] == [
        "spark-1 watchdog | one",
        "spark-2 rank     | two",
        "spark-3 watchdog | three",
        "spark-1 rank     | four",
        "spark-2 rank     | five",
    ]
    assert "warning: spark-4: no SSH connection" in done.stderr
    assert " acquire " not in (lab.root / "calls.log").read_text()


def test_since_is_in_the_controllers_zone(lab):
    since = "--data=sparkfleet_logs_since=2020-06-01 22:00"
    # With LC_ALL, Python starts anew, and so reads the zone.
    done = lab.run("pyinfra", *CALL, "--json", "--limit=spark-2", since, TZ="JST-9", LC_ALL="C.UTF-8")
    (line,) = map(json.loads, done.stdout.splitlines())
    assert line.pop("time").startswith("2020-06-01T23:")
    assert line == {"cluster": "lab", "host": "spark-2", "unit": "rank", "text": "five"}


def test_the_limit_says_when_it_was_hit(lab):
    done = logs(lab, "--limit=spark-2", since="2020-01-01", lines=1)
    assert done.stdout.endswith("| five\n") and "two" not in done.stdout
    assert "spark-2: the rank has logged more than the limit of 1 lines" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"since": 10}, "sparkfleet_logs_since: expected a time such as 10m"),
        ({"folow": "true"}, "Did you mean sparkfleet_logs_follow?"),
        ({"follow": "true", "failure": "true"}, "Set one of the two."),
    ],
)
def test_a_mistake_is_refused(lab, options, message):
    done = logs(lab, **options)
    assert done.returncode != 0
    assert message in done.stderr and "Traceback" not in done.stderr
    assert done.stdout == ""


def test_the_first_cause_is_on_top(lab):
    chain = printed(98, 1, 61, traceback("KeyError: 'scale'", "RuntimeError: no step"), "Worker_TP1")
    tell(lab, serving(10) + chain + failing(100, "rank 1 exited with status 1"))
    lines = logs(lab, failure="true").stdout.splitlines()
    assert lines[:3] == [
        "First cause, on spark-2: KeyError: 'scale'",
        "  raised at vllm/worker.py:10, in step",
        "  led to RuntimeError: no step",
    ]
    assert "  spark-1's watchdog: rank 1 exited with status 1" in lines
    assert lines[-1] == "other: no failure, since no watchdog has logged anything."


def test_following_ends_when_its_reader_has_left_although_no_line_comes(lab):
    command = [BIN / "pyinfra", *CALL, "--data=sparkfleet_logs_follow=true"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=lab.root, env=lab.env, text=True, **pipes) as following:
        try:
            lines = [following.stdout.readline() for _ in range(5)]
            following.stdout.close()
            status = following.wait(120)
        finally:
            following.kill()
        assert (status, "Traceback" in following.stderr.read()) == (0, False)
    assert lines[-1].endswith("| five\n")
