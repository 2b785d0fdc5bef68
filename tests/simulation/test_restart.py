"""restart.py on the simulated cluster. The invariants hold throughout."""

import itertools
from dataclasses import replace
from functools import partial

from sparkfleet_runtime.node import state
from tests.simulation import faults
from tests.simulation.host import LAYOUT, Process
from tests.simulation.test_stories import assert_settled, begin_upgrade, deploy, serving_after, states, world
from tests.simulation.world import World

__all__ = ["world"]


def test_a_restart_starts_what_serves_whatever_the_lab_says_and_keeps_the_rollback(world):
    before = world.serving
    lab = world.lab
    newcomer = world.add_host()
    world.lab = replace(lab, hosts=(newcomer, *reversed(lab.hosts)), artifact="m2")
    restart = deploy(world, "restart", "r3-crash", served_name="other", hang_timeout=33)
    assert restart.exit_status == 0
    assert "Letting running requests finish" in restart.output
    assert "Proved: known answers" in restart.output
    assert world.serving is not before
    assert world.serving.head.host is lab.hosts[0]
    assert not any(newcomer.units.values())

    world.lab = lab
    assert_settled(world, "r2")
    assert world.run("status").exit_status == 0
    assert world.run("rollback").exit_status == 0
    assert_settled(world, "r1")


def test_a_restart_that_is_killed_at_any_call_leaves_the_launch_and_the_rollback():
    # Every fifth call, since the same step is taken on each node in turn.
    for count in itertools.count(1, 5):
        with World(size=2) as world:
            deploy(world, "serve")
            deploy(world, "upgrade", "r2")
            restart = world.start("restart")
            world.trap("call", count, lambda _, restart=restart: restart.kill())
            world.wait(300, lambda restart=restart: restart.is_over)
            if restart.exit_status == 0:
                break
            assert serving_after(world, 30) == "r2"
            assert world.run("rollback").exit_status == 0
            assert serving_after(world, 0) == "r1"
    assert count > 50


def test_a_restart_brings_back_a_cluster_whose_watchdog_gave_up(world):
    deploy(world, "serve", max_restarts=0)
    faults.strike(world, faults.kill_rank, world.lab.hosts[1])
    assert serving_after(world, 60) is None
    restart = world.run("restart")
    assert restart.exit_status == 0
    assert "again after the watchdog gave up (rank 1" in restart.plan[-1]
    assert_settled(world, "r2")


def test_a_restart_that_fails_its_proof_says_so_and_keeps_the_rollback(world):
    world.lab.hosts[1].next_rank_is_wrong = True
    restart = world.run("restart")
    assert restart.exit_status == 1
    assert "The new start of glm-5.3-flash with vllm r2 failed: it answers differently" in restart.output
    assert serving_after(world, 30) == "r2"
    assert states(world)[0].state["previous"]["release"] == "r1"


def test_what_cannot_be_restarted_is_told_what_to_run(world):
    lab, meeting = world.lab, world.serving
    world.lab = replace(lab, hosts=lab.hosts[:3])
    assert "has a rank at 192.0.2.4, and no host of the inventory has" in world.run("restart").output
    assert world.serving is meeting

    world.lab = lab
    begin_upgrade(world, "r3-hang").kill()
    assert "lab is in a switch" in world.run("restart").output
    world.run("stop")
    assert (
        "is stopped, so there is nothing to restart. deploys/serve.py starts it"
        in world.run("restart").output
    )


def test_a_cluster_that_never_served_is_told_to_serve():
    with World() as world:
        restart = world.run("restart")
        assert restart.exit_status == 1
        assert "lab has never served. Run deploys/serve.py first." in restart.output


def test_a_launch_with_tls_is_left_serving_if_rank_0_has_lost_its_certificate(world):
    for host, stored in zip(world.lab.hosts, states(world), strict=True):
        stored.state["current"]["tls"] = True
        world.loop.spawn(partial(state.write, LAYOUT, stored.state, Process(host).machine.disk))
    world.wait(5)
    meeting = world.serving
    restart = world.run("restart")
    assert restart.exit_status == 1
    assert "spark-1 has lost the TLS certificate" in restart.output
    assert world.serving is meeting
