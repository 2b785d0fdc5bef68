"""Stories of clusters whose hosts change, and of checks that have no room beside the serving ranks."""

from dataclasses import replace

import pytest

from sparkfleet_runtime.node import state
from tests.simulation import members
from tests.simulation.host import LAYOUT
from tests.simulation.test_stories import deploy, serving_after
from tests.simulation.world import World


@pytest.fixture
def world():
    """Four hosts that have served r1, and serve r2."""
    with World() as world:
        deploy(world, "serve")
        assert deploy(world, "upgrade", "r2").exit_status == 0
        yield world


def list_hosts(world, *hosts):
    world.lab = replace(world.lab, hosts=hosts)


def ranks(world):
    """The hosts that run a rank."""
    return [host for host in world.hosts if host.rank and not host.rank.ended]


def state_on(world, host):
    return state.read(LAYOUT, world.outside_view(host).disk)


@pytest.mark.parametrize("before", [1, 2, 3, 8])
@pytest.mark.parametrize("after", [1, 2, 4, 7])
def test_any_size_becomes_any_other_in_one_deploy(before, after):
    with World(size=before) as world:
        deploy(world, "serve")
        hosts = [*world.hosts, *(world.add_host() for _ in range(after - before))][:after]
        list_hosts(world, *hosts)
        changed = deploy(world, "serve")
        assert changed.exit_status == 0
        assert ranks(world) == hosts
        assert ("Letting running requests finish" in changed.output) == (before != after)
        assert changed.output.count("has left, and its rank has stopped") == max(0, before - after)
        assert deploy(world, "status").exit_status == 0


def test_a_rank_0_that_left_stops_and_stays_so(world):
    head, *others = world.hosts
    list_hosts(world, *others[1:])
    assert "no host of the inventory has 192.0.2.1" in deploy(world, "status").output
    said = deploy(world, "serve").output
    assert "lab shrinks from 4 hosts to 2" in said
    assert "requests that run there cannot be drained" in said
    head.power_off()
    head.power_on()
    world.wait(600)
    assert ranks(world) == others[1:]


def test_a_node_that_left_and_cannot_be_told_stops_by_itself(world):
    *staying, leaver = world.hosts
    leaver.cut_from = set(staying)
    for host in staying:
        host.cut_from = {leaver}
    list_hosts(world, *staying)
    assert "192.0.2.4 does not answer" in deploy(world, "serve").output
    world.wait(20)
    assert leaver not in ranks(world)


def test_a_failed_shrink_goes_back_to_all_four(world):
    list_hosts(world, *world.hosts[:2])
    assert (
        "went back to glm-5.3-flash with vllm r2, which serves again"
        in deploy(world, "serve", "r3-crash").output
    )
    assert ranks(world) == world.hosts


def test_a_failed_shrink_stays_stopped_if_a_node_that_left_is_off(world):
    world.hosts[3].power_off()
    list_hosts(world, *world.hosts[:2])
    failed = deploy(world, "serve", "r3-crash")
    assert "All ranks are stopped, since the launch before needs a node at 192.0.2.4" in failed.output
    assert deploy(world, "serve", "r2").exit_status == 0


@pytest.mark.parametrize("is_full", [False, True])
def test_a_failed_growth_goes_back_and_leaves_the_new_host_out(world, is_full):
    old, new = list(world.hosts), world.add_host()
    new.stage("releases", "r3-crash")
    new.stage("artifacts", "m1")
    list_hosts(world, new, *old)
    world.lab = replace(world.lab, release="r3-crash")
    growth = world.start("serve")
    assert world.wait(30, lambda: "Letting running requests finish" in growth.output)
    new.storage.is_full = is_full
    assert world.wait(300, lambda: growth.is_over)
    assert "went back to glm-5.3-flash with vllm r2, which serves again" in growth.output
    assert (ranks(world), state_on(world, new)) == (old, state.empty())


@pytest.mark.parametrize("name", ["other", "lab"])
def test_a_host_of_another_cluster_brings_none_of_its_history(world, name):
    stranger = members.from_another_cluster(world, name)
    list_hosts(world, stranger, *world.hosts[:4])
    assert f"{stranger.name}: its state is not that of lab" in deploy(world, "status").output
    joined = deploy(world, "serve")
    assert f"{stranger.name} has a record of another cluster ({name})" in joined.output
    assert "Logprobs are within" in joined.output
    assert state_on(world, stranger)["previous"]["release"] == "r2"


def test_hosts_that_come_back_do_not_outvote_the_one_that_stayed(world):
    list_hosts(world, world.hosts[3])
    deploy(world, "serve", "r3")
    list_hosts(world, *world.hosts)
    failed = deploy(world, "serve", "r4-crash")
    assert "spark-1 has a record of an earlier launch, from before it left" in failed.output
    assert (serving_after(world, 0), ranks(world)) == ("r3", world.hosts[3:])


def test_a_renamed_cluster_keeps_its_history(world):
    world.lab = replace(world.lab, name="prod")
    assert deploy(world, "serve").plan == []
    assert deploy(world, "rollback").exit_status == 0
    assert serving_after(world, 0) == "r1"


def test_a_stop_leaves_each_cluster_its_own_launches_if_two_are_listed_as_one(world):
    stranger = members.from_another_cluster(world)
    list_hosts(world, *world.hosts)
    assert deploy(world, "stop").exit_status == 0
    records = [state_on(world, host) for host in (world.hosts[0], stranger)]
    assert [(found["wanted"], found["current"]["release"]) for found in records] == [
        ("stopped", "r2"),
        ("stopped", "foreign"),
    ]


def test_a_stop_that_reaches_only_a_new_host_fails(world):
    for host in world.hosts:
        host.has_ssh = False
    list_hosts(world, *world.hosts[:4], world.add_host())
    assert "so it may still serve" in deploy(world, "stop").output


def test_rollback_undoes_a_change_of_size_only_with_the_inventory(world):
    list_hosts(world, *world.hosts[:2])
    deploy(world, "serve")
    assert "ran on 4 hosts, and the inventory gives lab 2" in deploy(world, "rollback").output
    list_hosts(world, *world.hosts)
    assert deploy(world, "rollback").exit_status == 0
    assert ranks(world) == world.hosts


def begin_checks(world, release):
    """Returns the deploy, once the old ranks have made room."""
    world.lab = replace(world.lab, release=release, is_tight=True)
    upgrade = world.start("upgrade")
    assert world.wait(30, lambda: "The check begins" in upgrade.output)
    assert upgrade.plan[-1].startswith("drain, check engine, then switch to")
    assert ranks(world) == []
    return upgrade


def test_a_check_that_fails_after_the_drain_is_undone(world):
    upgrade = begin_checks(world, "r3-nan")
    assert world.wait(300, lambda: upgrade.is_over)
    assert "fails the check engine" in upgrade.output
    assert "went back to glm-5.3-flash with vllm r2, which serves again" in upgrade.output


def test_the_nodes_go_back_if_the_controller_dies_in_a_check(world):
    begin_checks(world, "r3").kill()
    assert deploy(world, "status").status.endpoint.message == "waiting for the early checks."
    assert serving_after(world, 140) == "r2"
    assert "the deploy went away during the early checks" in deploy(world, "status").output


def test_the_next_run_does_not_wait_for_a_trial_that_a_dead_one_holds(world):
    begin_checks(world, "r3").kill()
    world.verdicts["r3", 4] = {}
    assert deploy(world, "upgrade").exit_status == 0
    assert serving_after(world, 0) == "r3"


def test_a_speedup_that_fails_after_the_drain_is_left_out(world):
    world.lab = world.lab.setting(dense_bits=8)
    upgrade = begin_checks(world, "r3")
    world.fails_in_eight_bits = 1
    assert world.wait(300, lambda: upgrade.is_over)
    assert (upgrade.exit_status, serving_after(world, 0)) == (0, "r3")
    assert "The launch is without 8 bits" in upgrade.output
    assert "speedups" not in world.serving.launch


def test_a_stop_that_only_a_new_host_could_record_is_taken_back(world):
    stays, new = world.hosts[2], world.add_host()
    stays.storage.is_full = True
    list_hosts(world, stays, new)
    failed = deploy(world, "serve")
    assert "with vllm r2 could record the stop" in failed.output
    assert (serving_after(world, 30), state_on(world, new)) == ("r2", state.empty())
