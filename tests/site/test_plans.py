"""What pyinfra's command prints of a plan, on pretended nodes."""

import json

import pytest

from tests.site.test_order import Lab

pytestmark = pytest.mark.slow

# As wordy as real roles can be, for each host and each cluster.
WORDY = """
from sparkfleet.release.plan import Note

def plan(run):
    for cluster in run.clusters:
        yield Note(f"{cluster.name} is as it was", routine=True)
        yield Note(f"{cluster.name} has a patch staged\\nlog\\nTo drop it, do so.", "+a line\\n" * 50)
        url = f"http://{cluster.name}/v1"
        yield Conclusion(f"Proved: all.\\n{cluster.name} serves a model at {url}\\n  curl {url}")
    for node in run.nodes:
        yield Problem(node, "port", f"{node.name} has a port taken")

apply(*(role(f"Idle {number}")(lambda run: ()) for number in range(12)), role("Wordy")(plan))
"""
COSTLY = """
from sparkfleet.release.plan import Cost, Note

def plan(run):
    yield Note("all else stays", routine=True)
    yield Note("mind the gap")
    for cost in {costs}:
        yield Change(run.nodes[:2], "do it", lambda: None, cost=cost)

apply(role("Idle")(lambda run: ()), role("Costly")(plan))
"""


@pytest.fixture
def lab(project):
    return Lab(project)


def with_hosts(lab, count):
    data = {"sparkfleet_skip_checks": ["port"]}
    hosts = [(f"n{number}", {"sparkfleet_cluster": f"lab{number // 2}"}) for number in range(count)]
    lab.set(
        **{
            "hosts.py": f"from sparkfleet.release.command_line import take_over\ntake_over()\n"
            f"sparks = ({hosts}, {data})\n"
        }
    )


@pytest.mark.parametrize(("count", "flags"), [(2, "-y"), (4, "--dry"), (4, ""), (40, "-y")])
def test_a_run_that_changes_nothing_prints_at_most_30_lines(lab, count, flags):
    with_hosts(lab, count)
    lab.write(wordy=WORDY)
    lab.run(f"wordy.py {flags}")
    assert len(lab.output.splitlines()) <= 30, lab.output
    assert "No changes." in lab.output
    assert "lab0 has a patch staged ... To drop it, do so." in lab.output
    assert "lab0 serves a model at http://lab0/v1" in lab.output
    assert "as it was" not in lab.output


def test_verbose_leaves_nothing_out(lab):
    with_hosts(lab, 8)
    lab.write(wordy=WORDY)
    lab.run("wordy.py -y -v")
    for expected in ("lab3 is as it was", "+a line", "curl http://lab3/v1", "n7 has a port", "Grand total"):
        assert expected in lab.output
    assert "Starting operation: Idle 11" in lab.output


def test_pyinfra_still_reports_on_the_users_own_operations(lab):
    lab.set(state="stopped")
    lab.write(mine='apply(serve)\nown("after", name="Mine")')
    done = lab.run("mine.py", input="\n")
    assert "Starting operation: Mine" in done.stderr
    assert done.stderr.count("] Success") == 4
    assert "Detected changes:" in done.stderr and "Results:" in done.stderr
    assert "Serve" not in done.stderr
    assert "--> Serve" in done.stdout


def test_a_plan_ends_with_the_sum_of_its_costs(lab):
    costs = "[Cost(1 << 30, copy_bytes=1 << 20), Cost(None, build=True), Cost(restart=True, reboot=True)]"
    lab.write(costly=COSTLY.format(costs=costs))
    said = lab.run("costly.py --dry").stdout
    assert said.strip().splitlines()[-1] == (
        "Cost: a download of 2.0 GiB, and more of unknown size; a copy of 2.0 MiB; a build on 2 hosts; "
        "a restart of serving; a reboot of n1, n2."
    )
    assert "mind the gap" in said and "all else stays" not in said

    (plan,) = json.loads(lab.run("costly.py --dry --json").stdout)["sparkfleet"]["deploys"]
    assert plan["cost"]["download_bytes"] == 2 << 30
    assert plan["cost"]["unknown_downloads"] == plan["cost"]["reboot"] == ["n1", "n2"]
    assert plan["steps"][1]["changes"][1]["cost"]["download_bytes"] is None
    assert plan["steps"][1]["notes"] == ["all else stays", "mind the gap"]


def test_a_plan_that_costs_nothing_says_so_and_only_its_steps_with_changes_are_announced(lab):
    lab.write(costly=COSTLY.format(costs="[Cost()]"))
    lab.run("costly.py -y")
    assert "Cost: no download, copy, build, restart or reboot. Whatever serves goes on serving." in lab.output
    assert "--> Costly" in lab.output
    assert "Idle" not in lab.output and "Success" not in lab.output


def test_an_error_that_ends_in_a_carriage_return_is_printed(lab):
    failing = 'def fail():\n    raise SparkfleetError("the tool said: 50%\\r")\n'
    lab.write(mine=f'{failing}apply(role("Mine")(lambda run: [Change(run.nodes, "do it", fail)]))')
    assert "Mine failed:\nthe tool said: 50%" in lab.run("mine.py -y", status=1).stdout
