"""Several deploy files, and a user's own operations, in one run of pyinfra's command.

The nodes are pretended. What a node serves is a file, which the roles here read and their changes write.
tests/serving/test_several_deploys.py runs the real deploys.
"""

import json
import re
from pathlib import Path

import pytest

from tests.site.project import SECRET

pytestmark = pytest.mark.slow

HOSTS = ["n1", "n2", "n3", "n4"]
ROLES = """
from pathlib import Path

import gevent
from pyinfra.api import FunctionCommand, operation
from sparkfleet.release.plan import Change, Conclusion, Problem, role
from sparkfleet_runtime.errors import SparkfleetError

def note(event):
    with open("events.log", "a") as log:
        log.write(event + "\\n")

def switch(layout, key):
    pass

def set_to(wanted, node):
    gevent.sleep(0.05)
    node.call(switch, node.settings.engine_env)
    if Path("broken").exists():
        raise SparkfleetError("it broke")
    Path("state").write_text(wanted)
    note(wanted)

def planner(wanted):
    def plan(run):
        head = run.nodes[0]
        if Path("blocked").exists():
            yield Problem(head, "ports", "something is in the way")
        if Path("state").read_text() == wanted:
            yield Conclusion(f"it is {wanted}")
        else:
            diff = f"+{wanted} {head.settings.engine_env}\\r\\n"
            yield Change([head], f"make it {wanted}", lambda: set_to(wanted, head), diff)
    return plan

serve = role("Serve")(planner("serving"))
stop = role("Stop", needs_all=False, needs_settings=False)(planner("stopped"))

@role("Status", needs_settings=False)
def report(run):
    note("reported " + Path("state").read_text())
    run.exit_status = int(Path("state").read_text() != "serving")
    return ()

@operation()
def own(event, fails_on=None):
    def act(state, host):
        gevent.sleep(0.2 * (host.name == "n4"))
        Path("blocked").unlink(missing_ok=True)
        note(event)
        return host.name != fails_on
    yield FunctionCommand(act, (), {})

@operation()
def idle():
    yield from ()
"""
HEAD = "from pyinfra import host\nfrom sparkfleet.release.apply import apply\nfrom serving import *\n"
SERVE = "apply(serve)"
STATUS = "apply(report, read_only=True)"


class Lab:
    def __init__(self, project):
        self.project = project
        project.env["PYTHONPATH"] = f"{project.env.get('PYTHONPATH', '')}:{Path(__file__).parents[2]}"
        data = {"sparkfleet_engine_env": {"HF_TOKEN": SECRET}}
        project.write(
            {
                "config.py": "from tests.site import pretend_nodes\npretend_nodes.install()\n",
                "serving.py": ROLES,
                "hosts.py": f"sparks = ({HOSTS}, {data})\n",
                "state": "serving",
                "events.log": "",
            }
        )
        self.write(serve=SERVE, stop="apply(stop)", status=STATUS)

    def write(self, **deploys):
        self.project.write({f"{name}.py": f"{HEAD}{text}\n" for name, text in deploys.items()})

    def set(self, **files):
        self.project.write(files)

    def run(self, line, status=0, input=""):
        done = self.project.run("pyinfra", "hosts.py", *line.split(), input=input)
        self.output = done.stdout + done.stderr
        assert done.returncode == status, self.output
        assert "Traceback" not in self.output and SECRET not in self.output
        return done

    @property
    def events(self):
        return (self.project.root / "events.log").read_text().splitlines()


@pytest.fixture
def lab(project):
    return Lab(project)


@pytest.mark.parametrize("flag", ["", "--serial", "--no-wait", "--parallel 1"])
def test_each_deploy_file_sees_what_the_one_before_has_done(lab, flag):
    lab.run(f"stop.py serve.py stop.py serve.py -y {flag}")
    assert lab.events == ["stopped", "serving", "stopped", "serving"]


def test_a_role_that_the_deploy_file_defines_is_planned_once(lab):
    lab.write(mine='apply(role("Mine")(planner("stopped")))')
    lab.run("mine.py -y")
    assert lab.events == ["stopped"]
    assert "is made again" not in lab.output


def test_the_same_call_twice_in_a_file_is_planned_twice(lab):
    lab.write(twice="for step in (stop, serve, stop):\n    apply(step)")
    lab.run("twice.py -y")
    assert lab.events == ["stopped", "serving", "stopped"]


@pytest.mark.parametrize("flag", ["-y", ""])
def test_a_run_does_not_end_on_what_a_later_deploy_has_undone(lab, flag):
    said = lab.run(f"serve.py stop.py serve.py stop.py {flag}", input="y\n" * 3).stdout
    assert said.count("it is serving") == 1
    assert "it is stopped" not in said
    assert not said.rstrip().endswith("it is serving")


@pytest.mark.parametrize(
    ("answers", "status", "events"),
    [("y\ny\n", 0, ["stopped", "serving"]), ("y\nn\n", 1, ["stopped"]), ("n\n", 1, [])],
)
def test_a_change_that_the_forecast_lacked_is_asked_for(lab, answers, status, events):
    lab.run("stop.py serve.py", status, input=answers)
    assert lab.events == events
    assert "It is made again after the operations before it" in lab.output


def test_a_plan_that_stays_as_it_was_shown_is_asked_for_once(lab):
    lab.write(mine='own("before")\napply(stop)')
    lab.run("mine.py", input="y\n")
    assert lab.events == ["before"] * 4 + ["stopped"]
    assert lab.output.count("Make these changes?") == 1


@pytest.mark.parametrize("flags", ["-y", "-y --no-wait", "-y --parallel 1", ""])
def test_own_operations_run_in_their_order_and_may_mend_a_problem(lab, flags):
    lab.set(state="stopped", blocked="")
    lab.write(mine=f'own("before")\n{SERVE}\nown("after")')
    lab.run(f"mine.py {flags}", input="y\n")
    assert lab.events == ["before"] * 4 + ["serving"] + ["after"] * 4


def test_an_operation_on_one_host_is_seen_too(lab):
    lab.set(state="stopped", blocked="")
    lab.write(mine=f'if host.name == "n4":\n    own("before")\n{SERVE}')
    lab.run("mine.py -y")
    assert lab.events == ["before", "serving"]


def test_a_problem_that_nothing_before_would_mend_stops_the_run_at_once(lab):
    lab.set(state="stopped", blocked="")
    lab.write(mine=f'idle()\n{SERVE}\nown("after")')
    lab.run("mine.py", status=1, input="y\n")
    assert "Nothing was changed, because:\n  n1: something is in the way" in lab.output
    assert lab.events == []


def test_a_failed_operation_on_one_host_keeps_the_cluster_as_it_is(lab):
    lab.set(state="stopped")
    lab.write(mine=f'own("before", fails_on="n3")\n{SERVE}\nown("after")')
    lab.run("mine.py -y", status=1)
    assert "n3: an earlier operation failed there" in lab.output
    assert lab.events == ["before"] * 4


@pytest.mark.parametrize("flag", ["", "--no-wait", "--serial"])
def test_nothing_runs_after_a_failed_change_even_on_hosts_that_it_left_alone(lab, flag):
    lab.set(broken="")
    lab.write(mine='own("after")')
    lab.run(f"stop.py mine.py -y {flag}", status=1)
    assert "Stop failed:\nit broke" in lab.output
    assert lab.events == []


def test_serial_is_refused_where_it_would_break_the_order(lab):
    lab.write(mine='own("before")\napply(stop)')
    lab.run("mine.py -y --serial", status=1)
    assert "give those operations _serial=True" in lab.output
    assert lab.events == []


def test_a_mistake_in_the_settings_is_found_before_the_first_deploy_runs(lab):
    lab.run("stop.py serve.py -y --data sparkfleet_api_prot=1", status=1)
    assert "Did you mean sparkfleet_api_port?" in lab.output
    assert lab.events == []


def test_nothing_is_stopped_if_a_host_that_the_next_deploy_needs_is_down(lab):
    config = (lab.project.root / "config.py").read_text()
    lab.set(**{"config.py": config + "pretend_nodes.DOWN.add('n3')\n"})
    lab.run("stop.py serve.py -y", status=1)
    assert "Nothing was changed, since not every host answers.\nn3:" in lab.output
    assert lab.events == []


def test_a_stop_keeps_the_root_that_serves_though_the_next_deploy_names_another(lab):
    lab.set(**{"past.json": json.dumps({"n1": {"root": "/data/old"}})})
    lab.run("stop.py serve.py -y --data sparkfleet_root=/data/new")
    calls = (lab.project.root / "calls.log").read_text()
    assert re.findall(r"n1 switch (\S+)", calls) == ["/data/old", "/data/new"]


@pytest.mark.parametrize(
    ("files", "status", "events"),
    [
        ("status.py", 1, ["reported stopped"]),
        ("serve.py status.py", 0, ["serving", "reported serving"]),
        ("status.py serve.py", 0, ["reported stopped", "serving"]),
        ("serve.py stop.py status.py", 1, ["serving", "stopped", "reported stopped"]),
        ("mine.py", 1, ["reported stopped"] + ["after"] * 4),
    ],
)
def test_a_report_takes_its_turn_and_the_last_sets_the_exit_status(lab, files, status, events):
    lab.set(state="stopped")
    lab.write(mine=f'{STATUS}\nown("after")')
    lab.run(f"{files} -y", status)
    assert lab.events == events
    assert ("Results:" in lab.output) == (files == "mine.py")


def test_verbose_shows_each_call_and_its_time_but_no_argument(lab):
    assert re.search(r"\[n1\] serving\.switch took \d+ ms", lab.run("stop.py -y -v").stderr)
    assert len(re.findall(r"\[n\d\] lock\.acquire took", lab.output)) == 4
    lab.run("serve.py -y")
    assert " took " not in lab.output


def test_the_json_of_a_dry_run_holds_every_deploys_plan_with_its_diffs(lab):
    printed = json.loads(lab.run("stop.py serve.py --dry --json").stdout)
    assert [(entry["name"], entry["hosts_with_change"]) for entry in printed["plan"]] == [
        ("Stop", ["n1"]),
        ("Serve", []),
    ]
    stop, serve = printed["sparkfleet"]["deploys"]
    diff = "+stopped {'HF_TOKEN': '****'}\r\n"
    change = {"hosts": ["n1"], "summary": "make it stopped", "diff": diff, "disk_bytes": 0}
    step = {"name": "Stop", "notes": [], "changes": [change], "problems": []}
    del stop["cost"], stop["steps"][0]["changes"][0]["cost"]
    assert stop == {"file": "stop.py", "forecast": False, "error": None, "steps": [step]}
    assert (serve["file"], serve["forecast"]) == ("serve.py", True)
    assert lab.events == []


def test_the_json_of_a_refused_plan_names_its_problems(lab):
    lab.set(blocked="")
    [stop] = json.loads(lab.run("stop.py --dry --json", status=1).stdout)["sparkfleet"]["deploys"]
    problem = {"host": "n1", "check": "ports", "message": "something is in the way", "skipped": False}
    assert stop["steps"][0]["problems"] == [problem]
    assert "something is in the way" in stop["error"]
