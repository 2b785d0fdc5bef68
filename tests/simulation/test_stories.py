"""Single stories on the simulated cluster, for what owners are told. The invariants hold throughout."""

import itertools
from dataclasses import replace

import pytest

from sparkfleet_runtime.node import state
from tests.simulation import faults
from tests.simulation.host import LAYOUT
from tests.simulation.world import World


@pytest.fixture
def world():
    """It has served r1, and serves r2."""
    with World() as world:
        assert deploy(world, "serve").exit_status == 0
        assert deploy(world, "upgrade", "r2").exit_status == 0
        yield world


def deploy(world, kind, release=None, **settings):
    world.lab = replace(world.lab, release=release or world.lab.release).setting(**settings)
    return world.run(kind)


def begin_upgrade(world, release):
    """Returns the deploy, once the new ranks are starting."""
    world.lab = replace(world.lab, release=release)
    upgrade = world.start("upgrade")
    assert world.wait(30, lambda: "The ranks are starting" in upgrade.output)
    return upgrade


def serving_after(world, seconds):
    world.wait(seconds)
    return world.serving and world.serving.launch["release"]


def states(world):
    return [state.inspect(LAYOUT, world.outside_view(host).disk) for host in world.lab.hosts]


def assert_settled(world, release):
    first, *others = states(world)
    assert others == [first] * 3
    assert (first.state["trial"], first.damage) == (None, [])
    assert serving_after(world, 0) == release


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ("crash", "rank 3 exited with status 1"),
        ("hang", "no completion within sparkfleet_start_timeout"),
        ("wrong", "it answers differently from the launch before"),
        ("nan", "the model answers with NaN"),
    ],
)
def test_a_bad_upgrade_is_undone_while_the_laptop_is_closed(world, flaw, reason):
    upgrade = begin_upgrade(world, f"r3-{flaw}")
    upgrade.pause(600)
    assert serving_after(world, 100) == "r2"
    assert f"failed and was undone: {reason}" in world.run("status").status.last_switch

    world.wait(600)
    assert upgrade.exit_status == 1
    assert reason in upgrade.output
    assert_settled(world, "r2")


def test_a_good_upgrade_is_finished_without_its_controller_and_outlives_a_power_cut(world):
    begin_upgrade(world, "r3").kill()
    assert serving_after(world, 30) == "r3"
    faults.cut_all_power(world, None)
    assert serving_after(world, 100) == "r3"
    meeting = world.serving
    assert "r3 was proved, and the nodes have kept it" in deploy(world, "upgrade").output
    assert world.serving is meeting
    assert_settled(world, "r3")
    assert deploy(world, "rollback").exit_status == 0
    assert_settled(world, "r2")


def test_the_next_run_joins_a_trial_that_is_still_going(world):
    begin_upgrade(world, "r3").kill()
    world.wait(1)
    rank = world.lab.hosts[0].rank
    assert deploy(world, "upgrade").exit_status == 0
    assert world.serving.head is rank
    assert_settled(world, "r3")


@pytest.mark.parametrize("rank", [0, 2])
def test_rollback_after_a_power_cut_in_a_trial_keeps_what_served_before_it(world, rank):
    upgrade = begin_upgrade(world, "r3")
    host = world.lab.hosts[rank]
    host.power_off()
    world.wait(120)
    assert upgrade.exit_status == 1
    assert "The nodes finish or undo the switch by themselves" in upgrade.output
    host.power_on()
    assert serving_after(world, 30) == "r2"
    assert deploy(world, "rollback").exit_status == 0
    assert_settled(world, "r2")
    assert "rollback.py took lab away from vllm r3 (release r3)" in deploy(world, "upgrade").output


def test_a_disk_that_fills_in_a_trial_keeps_the_cluster_down_only_until_there_is_room(world):
    upgrade = begin_upgrade(world, "r3")
    world.lab.hosts[0].storage.is_full = True
    assert not serving_after(world, 300)
    assert upgrade.exit_status == 1
    assert "its disk is full" in world.run("status").status.endpoint.message
    world.lab.hosts[0].storage.is_full = False
    assert serving_after(world, 30) == "r2"


def test_a_switch_that_cannot_be_recorded_restarts_nothing(world):
    meeting = world.serving
    for host in world.lab.hosts:
        host.stage("releases", "r3")
    world.lab.hosts[2].storage.is_full = True
    failed = deploy(world, "upgrade", "r3")
    assert "spark-3: [Errno 28] No space left on device" in failed.output
    assert "The trial did not begin, and glm-5.3-flash with vllm r2 still serves." in failed.output
    assert world.serving is meeting


@pytest.mark.slow
@pytest.mark.parametrize("fault", [faults.kill_controllers, faults.cut_ssh, faults.partition])
def test_the_next_run_settles_an_interruption_at_any_step(fault):
    # A call is two steps, and most are made to four nodes at once. A stride of three meets them all.
    for count in itertools.count(1, 3):
        with World(count) as world:
            deploy(world, "serve")
            world.trap("call", count, lambda host, world=world: faults.strike(world, fault, host))
            upgrade = deploy(world, "upgrade", "r2")
            if not upgrade.is_disturbed:
                break
            world.wait(130)
            release = "r1" if count % 2 else "r2"  # The operator may think better of it.
            assert deploy(world, "upgrade", release).exit_status == 0, "\n".join(world.lines)
            assert_settled(world, release)
    assert upgrade.exit_status == 0
    assert count > 100


@pytest.mark.parametrize("ranks", [[0], [2], [0, 1, 2, 3]])
def test_it_serves_again_after_a_reboot(world, ranks):
    before = world.serving
    for rank in ranks:
        faults.cut_power(world, world.lab.hosts[rank])
    assert serving_after(world, 100) == "r2"
    assert world.serving is not before


def test_workers_stop_when_rank_0_is_cut_off_but_not_when_only_its_watchdog_is_away(world):
    head, *workers = world.lab.hosts
    units, head.units = head.units, dict.fromkeys(head.units, "")
    head.watchdog.kill()
    assert serving_after(world, 200) == "r2"

    head.units = units
    head.start_watchdog()
    head.cut_from = set(workers)
    for worker in workers:
        worker.cut_from = {head}
    world.wait(20)
    assert all(host.rank.ended for host in world.lab.hosts)


def test_a_worker_that_cannot_reach_rank_0_is_named_and_waited_for(world):
    deploy(world, "serve", max_restarts=0)
    head, worker, *_ = world.lab.hosts
    worker.cut_from = {head}
    assert not serving_after(world, 500)
    message = world.run("status").status.endpoint.message
    assert message.startswith("waiting for rank 1, where rank 0's watchdog cannot be reached")
    worker.cut_from = set()
    assert serving_after(world, 20) == "r2"


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(("kind", "release"), [("stop", None), ("rollback", "r1"), ("serve", "r2")])
def test_with_a_damaged_state_healing_goes_on_and_any_deploy_mends_it(world, rank, kind, release):
    host = world.lab.hosts[rank]
    host.storage.put(str(LAYOUT.state), b'{"format": 2, "ser')
    faults.cut_power(world, host)
    assert serving_after(world, 100) == "r2"
    [problem] = world.run("status").status.problems
    assert problem.startswith(f"{host.name}: {LAYOUT.state} is damaged")
    assert deploy(world, kind).exit_status == 0
    assert_settled(world, release)


def test_a_dead_rank_is_restarted_while_nft_fails(world):
    host = world.lab.hosts[1]
    host.failing.add("nft")
    world.wait(70)
    faults.kill_rank(world, host)
    assert serving_after(world, 20) == "r2"
    assert world.run("status").status.problems == ["spark-2: nft failed"]


def test_dates_in_the_future_hide_no_frozen_rank_and_restart_no_sound_one(world):
    host = world.lab.hosts[2]
    host.cache_time = host.wall_time()
    host.clock_offset -= 3600
    before = world.serving
    host.rank.is_frozen = True
    assert "rank 2 is frozen" in world.run("status").status.endpoint.message
    assert serving_after(world, 40) == "r2"
    assert world.serving is not before
    assert deploy(world, "serve").plan == []


def test_an_overloaded_cluster_is_busy_and_needs_no_change(world):
    world.overloaded_until = world.loop.now + 1000
    assert serving_after(world, 500) == "r2"
    status = world.run("status")
    assert (status.exit_status, status.status.endpoint.message[:5]) == (0, "busy:")
    assert deploy(world, "serve").plan == []


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_deploy_waits_for_a_compile_since_it_may_hide_a_broken_link(world, is_broken):
    meeting, rank = world.serving, world.lab.hosts[1].rank
    meeting.is_broken = is_broken
    meeting.compiles_until = world.loop.now + 50
    rank.runs_compiler = True
    world.loop.later(50, lambda: setattr(rank, "runs_compiler", False))
    if not is_broken:
        status = world.run("status")
        assert (status.exit_status, status.status.endpoint.message[:21]) == (0, "busy: rank 1 compiles")
    assert deploy(world, "serve").exit_status == 0
    assert world.serving.is_stepping
    assert (world.serving is not meeting) == is_broken


def test_changing_the_hang_timeout_restarts_nothing_as_the_plan_says(world):
    meeting = world.serving
    for seconds in (6000, 10):
        [summary] = deploy(world, "serve", hang_timeout=seconds).plan
        assert "serving does not restart" in summary
        world.wait(500)
    assert world.serving is meeting


def test_rollback_says_beforehand_that_a_new_node_lacks_the_old_release(world):
    world.replace_host(world.lab.hosts[2], "192.0.2.3")
    assert deploy(world, "serve").exit_status == 0
    meeting = world.serving
    refused = deploy(world, "rollback")
    assert "Nothing was changed" in refused.output
    assert "releases/r1 is gone" in refused.output
    assert world.serving is meeting


@pytest.mark.parametrize("rank", [0, 2])
def test_rollback_runs_the_old_launch_on_the_node_that_replaced_another(world, rank):
    new = world.replace_host(world.lab.hosts[rank], "192.0.2.99")
    new.stage("releases", "r2")
    assert "If a node was replaced, run deploys/serve.py" in deploy(world, "rollback").output
    assert deploy(world, "serve", "r3").exit_status == 0
    assert "the earlier launch runs on the present nodes" in deploy(world, "rollback").output
    assert_settled(world, "r2")
    assert world.serving.ranks[rank].host is new


def test_a_failed_reorder_goes_back_to_the_old_order(world):
    head = world.lab.hosts[0]
    world.lab = replace(world.lab, hosts=world.lab.hosts[::-1])
    assert (
        "went back to glm-5.3-flash with vllm r2, which serves again"
        in deploy(world, "upgrade", "r3-crash").output
    )
    assert world.serving.head.host is head
