"""What the simulated nodes remember of profiles, and keep for them. `sparkfleet_keep` is 0."""

import itertools
from dataclasses import replace

import pytest

from sparkfleet.cluster.profiles import room_advice
from sparkfleet_runtime.node import state
from tests.simulation import faults
from tests.simulation.host import LAYOUT
from tests.simulation.world import World


@pytest.fixture
def world():
    """It has served r1 with no profile, and serves r2 as `a`."""
    with World(size=2) as world:
        assert serve(world, None, 1).exit_status == 0
        assert serve(world, "a", 2).exit_status == 0
        yield world


def serve(world, profile, number):
    world.lab = replace(world.lab, profile=profile, release=f"r{number}", artifact=f"m{number}")
    return world.run("serve")


def forget(world, name):
    world.lab = world.lab.setting(forget_profile=name)
    return world.run("forget")


def remembered(world):
    return world.run("status").status.profile


def held(world):
    """The numbers of the releases and of the artifacts, which all nodes have alike."""
    kinds = (host.staged[kind] for host in world.lab.hosts for kind in ("releases", "artifacts"))
    (numbers,) = {"".join(sorted(id[1] for id in ids)) for ids in kinds}
    return numbers


def advice(world):
    return room_advice(state.read(LAYOUT, world.outside_view(world.lab.hosts[0]).disk))


def test_only_the_last_launch_of_each_profile_is_kept(world):
    for profile, number in (("a", 3), ("b", 4), ("c", 5), ("c", 6), ("c", 7)):
        serve(world, profile, number)
    assert held(world) == "13467"


def test_a_failed_switch_keeps_the_profile_and_shelves_nothing(world):
    failed = serve(world, "b", "3-crash")
    assert (failed.exit_status, remembered(world)) == (1, "a")
    assert "lab stays with the profile a." in failed.output
    serve(world, "a", 4)
    assert held(world) == "124"


def test_a_rollback_returns_to_the_profile_before(world):
    serve(world, "b", 3)
    assert (
        "go back to glm-5.3-flash with vllm r2, and to the profile a; serving restarts"
        in world.run("rollback").plan
    )
    assert remembered(world) == "a"


def test_a_profile_with_the_same_launch_needs_no_restart(world):
    before = world.serving
    for profile in ("b", None):
        assert "with the same launch; serving does not restart" in serve(world, profile, 2).plan[0]
        assert remembered(world) == profile
    world.wait(60)
    assert world.serving is before


def test_forgetting_deletes_what_nothing_else_needs(world):
    serve(world, "twin", 2)
    serve(world, "b", 3)
    assert "a return to none. To let one go, run deploys/forget.py" in advice(world)
    serve(world, "c", 4)
    before = world.serving
    for name, left in (("none", "234"), ("a", "234"), ("twin", "34"), ("b", "34")):
        assert (forget(world, name).exit_status, held(world)) == (0, left)
    assert (world.serving, advice(world)) == (before, "")
    assert world.run("status").exit_status == 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a", "Switch to another before"), ("x", "The nodes keep files for none"), (None, "Name a profile")],
)
def test_only_a_profile_that_was_left_can_be_forgotten(world, name, expected):
    refused = forget(world, name)
    assert (refused.exit_status, held(world)) == (1, "12")
    assert expected in refused.output


def test_the_profile_follows_the_launch_wherever_the_controller_dies():
    outcomes = set()
    for count in itertools.count(1, 5):
        with World(count, size=2) as world:
            serve(world, None, 1)
            serve(world, "a", 2)
            world.trap("call", count, lambda host, w=world: faults.strike(w, faults.kill_controllers, host))
            if not serve(world, "b", 3).is_disturbed:
                break
            world.wait(130)
            outcomes.add((world.serving.launch["release"], remembered(world)))
            has_switched = remembered(world) == "b"
            serve(world, "c", 4)
            serve(world, "c", 5)
            assert held(world) == ("12345" if has_switched else "1245")
    assert outcomes == {("r2", "a"), ("r3", "b")}
