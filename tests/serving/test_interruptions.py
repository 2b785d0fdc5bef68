"""Deploys that are killed, cut off or started twice. The tests share one cluster."""

import itertools
import os
import signal
import sys

import pytest

from tests.serving.fleet import HOSTS, standin_fleet, standin_stack

LOCK = "/run/sparkfleet/deploy.lock"


@pytest.fixture(scope="module")
def fleet(new_module_lab, tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("stacks"), itertools.count(2)
    fleet = standin_fleet(new_module_lab, folder)

    def bump():
        version = f"{next(numbers)}.0"
        fleet.use(stack=str(standin_stack(folder, fleet.lab.wheelhouse, version)))
        return version

    fleet.bump = bump
    fleet.deploy("serve")
    return fleet


def await_unlocked(fleet):
    """A node that was cut off learns only later that its controller has gone."""
    for host in HOSTS:
        fleet.lab.on(host, "flock", "--timeout=150", LOCK, "true")


def assert_settled(fleet, version):
    states = [fleet.state(host) for host in HOSTS]
    assert states == states[:1] * 4
    assert states[0]["trial"] is None
    assert (fleet.version(), fleet.mixed()) == (version, "")


@pytest.mark.parametrize("how", ["kill", "cut"])
def test_the_next_run_settles_an_interruption_at_any_step(fleet, how):
    reached = []
    for number in itertools.count(1):
        old_stack, old_version = fleet.lab.variables["sparkfleet_stack"], fleet.version()
        version, victim = fleet.bump(), HOSTS[number % 2 * 2]
        env = {"INTERRUPT": f"{how}:{number}", "VICTIM": victim, "PYTHONPATH": os.pathsep.join(sys.path)}
        run = fleet.lab.deploy("tests/serving/interrupted.py", "-y", env=env, check=False)
        assert "Traceback" not in run.stdout
        if "INTERRUPTED" not in run.stdout:
            assert run.returncode == 0, run.stdout
            break
        reached.append(run.stdout.partition("INTERRUPTED at ")[2].split()[0])
        assert run.returncode != 0 or fleet.state()["trial"] is None, run.stdout
        fleet.lab.restore(victim)
        await_unlocked(fleet)
        if number % 3 == 0:  # the operator thinks better of it
            fleet.use(stack=old_stack)
            version = old_version
        fleet.deploy("upgrade")
        assert_settled(fleet, version)
    assert {"api.drain", "state.write", "api.answers", "releases.prune"} <= set(reached)


def test_a_cable_pulled_during_an_upload_ends_the_deploy(fleet):
    version, env = fleet.version(), {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        run = fleet.lab.deploy("tests/serving/cut_upload.py", "-y", env=env, check=False, timeout=90)
    finally:
        fleet.lab.restore("spark-4")
    assert (run.returncode, "Traceback" in run.stdout) == (1, False)
    assert "spark-4: no answer for 4 s" in run.stdout
    await_unlocked(fleet)
    fleet.deploy("upgrade")
    assert_settled(fleet, version)


def test_ctrl_c_exits_non_zero_and_rollback_undoes_the_trial(fleet):
    version = fleet.version()
    hanging = {"sparkfleet_engine_env": {"STANDIN_FAULT": "hang"}}
    with fleet.lab.start_deploy("deploys/upgrade.py", "-y", variables=hanging) as upgrade:
        next(line for line in upgrade.stdout if "Four ranks are starting" in line)
        fleet.lab.signal(upgrade, signal.SIGINT)
        output, _ = upgrade.communicate()
    assert (upgrade.returncode, "Traceback" in output) == (130, False)
    fleet.deploy("rollback")
    assert_settled(fleet, version)


def test_a_second_deploy_is_refused_until_the_first_one_is_found_dead(fleet):
    version = fleet.bump()
    with fleet.lab.start_deploy("deploys/upgrade.py") as first:
        try:
            next(line for line in first.stdout if "will be shown in the results" in line)
            refused = fleet.deploy("stop", check=False)
            assert refused.returncode == 1
            assert "another deploy holds the lock" in refused.stdout
            assert "deploys/upgrade.py" in refused.stdout
            assert "serving restarts" in fleet.deploy("upgrade", "--dry").stdout
            # As if its machine had lost power a while ago.
            fleet.lab.signal(first, signal.SIGSTOP)
            for host in HOSTS:
                fleet.lab.on(host, "touch", "--date=-5 minutes", LOCK)
            fleet.deploy("upgrade")
        finally:
            fleet.lab.signal(first, signal.SIGKILL)
    assert_settled(fleet, version)
