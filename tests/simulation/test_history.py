"""What status.py tells of the past, on the simulated cluster."""

from dataclasses import replace

from sparkfleet.serving.stopping import FOR_MAINTENANCE, is_paused
from sparkfleet.serving.switch import Switch
from sparkfleet.status import history
from sparkfleet_runtime.node.serving.history import MOST_EVENTS
from tests.simulation.test_stories import begin_upgrade, deploy, serving_after, states, world
from tests.simulation.world import World

__all__ = ["world"]


def entries(world):
    return world.run("status").status.history


def last_line(world):
    return list(history.lines("lab", entries(world)))[-1]


def test_it_tells_each_change_with_its_cause_and_who_made_it(world):
    deploy(world, "upgrade", "r3-crash")
    deploy(world, "serve", "r2", served_name="other")
    world.run("rollback")
    world.run("restart")
    deploy(world, "serve", served_name="glm-5.3-flash", hang_timeout=30)
    world.lab = replace(world.lab, profile="a")
    world.run("serve")
    world.run("serve")
    world.run("stop")
    world.run("serve")
    found = entries(world)
    assert [(entry.by, entry.cause, entry.changes, entry.outcome) for entry in found] == [
        ("serve 1", "first start", [], "proved"),
        ("upgrade 2", "upgrade", ["vllm r1 -> r2"], "proved"),
        ("upgrade 3", "upgrade", ["vllm r2 -> r3-crash"], "failed"),
        ("serve 4", "settings", ["sparkfleet_served_name: glm-5.3-flash -> other"], "proved"),
        ("rollback 5", "rollback", ["sparkfleet_served_name: other -> glm-5.3-flash"], "proved"),
        ("restart 6", "restart", [], "proved"),
        ("serve 7", "settings", ["sparkfleet_hang_timeout: 20 -> 30"], "done"),
        ("serve 8", "profile", ["profile: none -> a"], "done"),
        ("stop 10", "stop", [], "done"),
        ("serve 11", "start", [], "proved"),
    ]
    assert found[2].reason == "rank 3 exited with status 1"
    assert found[0].launch == "glm-5.3-flash with vllm r1"
    assert found[0].time < found[0].ended < found[2].time < found[2].ended
    assert not any(entry.unattended for entry in found)
    heading, *shown = history.lines("lab", found)
    assert (heading, len(shown)) == ("lab's history (the last 5 of 10; --json has all):", 5)


def test_a_trial_that_the_nodes_finish_alone_is_told_at_once_and_after_the_next_deploy(world):
    begin_upgrade(world, "r3-hang").kill()
    assert last_line(world).endswith("vllm r2 -> r3-hang. On trial")
    assert serving_after(world, 100) == "r2"
    assert "Failed: no completion within sparkfleet_start_timeout" in last_line(world)
    begin_upgrade(world, "r4").kill()
    assert serving_after(world, 30) == "r4"
    world.run("upgrade")
    failed, proved = list(history.lines("lab", entries(world)))[-2:]
    assert "Failed after its deploy had gone: no completion" in failed
    assert proved.endswith("vllm r2 -> r4. Proved after its deploy had gone")


def test_it_outlives_rank_0(world):
    begin_upgrade(world, "r3").kill()
    head = world.lab.hosts[0]
    head.power_off()
    assert [entry.outcome for entry in entries(world)] == ["proved", "proved", "unknown"]
    world.run("stop")
    world.replace_host(head, head.address)
    assert world.run("serve").exit_status == 0
    assert [entry.cause for entry in entries(world)] == [
        "first start",
        "upgrade",
        "upgrade",
        "stop",
        "upgrade",
    ]


def test_a_stop_that_reached_one_node_is_told_once(world):
    for host in world.lab.hosts[:3]:
        host.storage.is_full = True
    world.run("stop")
    for host in world.lab.hosts:
        host.storage.is_full = False
    assert entries(world)[-1].cause == "stop"
    world.run("serve")
    assert [entry.cause for entry in entries(world)][2:] == ["stop", "start"]


def test_a_stop_keeps_maintenance_from_starting_what_it_had_stopped(world, monkeypatch):
    stop = Switch.stop
    with monkeypatch.context() as patch:
        patch.setattr(Switch, "stop", lambda switch: stop(switch, FOR_MAINTENANCE))
        world.run("stop")
    assert is_paused(states(world)[0])
    world.run("stop")
    assert not is_paused(states(world)[0])
    assert not world.run("stop").plan


def test_it_is_bounded():
    with World(size=1) as world:
        for seconds in range(20, 25 + MOST_EVENTS):
            deploy(world, "serve", hang_timeout=seconds)
        kept = states(world)[0].state["history"]
        assert (len(kept), kept[-1]["by"]) == (MOST_EVENTS, world.deploys[-1].name)
