"""Each invariant can fail: with a fault planted in the real code, some early seed breaks it."""

import pytest

from sparkfleet.serving import upkeep, waiting
from sparkfleet.serving.switch import Switch
from sparkfleet_runtime.node import copies, state
from sparkfleet_runtime.node.serving import health, launch, logprobs
from sparkfleet_runtime.node.serving.head import Head
from sparkfleet_runtime.node.serving.keeper import Keeper
from tests.simulation import referee
from tests.simulation.disk import Disk
from tests.simulation.schedule import TESTED_SEEDS, simulate

chosen, doing, follow = launch.chosen, health.doing, Keeper.follow


def nothing(*_):
    return None


def workers_keep_the_old_launch(machine):
    deployment = chosen(machine)
    if launch.own_rank(machine.network, deployment) == 0:
        return deployment
    return state.read(machine.layout, machine.disk)["current"] or deployment


def never_stops(keeper, deployment, tickets, may_start):
    if keeper.own["pid"] is None or keeper.own["rank"]:
        follow(keeper, deployment, tickets, may_start)


PLANTS = {
    "workers keep the old launch": (launch, "chosen", workers_keep_the_old_launch, referee.APART),
    "a stop is not recorded": (Switch, "_try_to_write", nothing, referee.STAYS_STOPPED),
    "only the newest release is kept": (upkeep, "kept", lambda newest, *_: newest[:1], referee.NEVER_LOST),
    "nothing is flushed": (Disk, "flush", nothing, referee.NEVER_LOST),
    "compiling is a hang": (health, "doing", lambda m: doing(m) | {"compiling": False}, referee.LEFT_ALONE),
    "no hang is noticed": (Head, "_stall", nothing, referee.RECOVERS),
    "there is no spare": (copies, "spare_of", lambda path: path, referee.RECOVERS),
    "going back is not awaited": (waiting, "for_service", nothing, referee.TRUTHFUL),
    "answers are not compared": (logprobs, "compare", lambda *args: "", referee.TRUTHFUL),
    "there is no firewall": (Keeper, "wall", nothing, referee.WALLED),
    "rank 0 goes on without its peers": (Keeper, "follow", never_stops, referee.LEAVES),
    "checks do not wait for room": (waiting, "for_room", nothing, referee.ROOM),
}
# The search starts at the seed that last found the fault. One that is out of date only costs time.
LAST_FOUND_BY = {
    "nothing is flushed": 26,
    "compiling is a hang": 114,
    "no hang is noticed": 18,
    "there is no spare": 37,
    "going back is not awaited": 23,
    "answers are not compared": 33,
    "rank 0 goes on without its peers": 124,
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", PLANTS)
def test_a_planted_fault_is_found_and_replays(monkeypatch, fault):
    owner, name, planted, invariant = PLANTS[fault]
    monkeypatch.setattr(owner, name, planted)
    start = LAST_FOUND_BY.get(fault, 0)
    outcomes = map(simulate, [*TESTED_SEEDS[start:], *TESTED_SEEDS[:start]])
    found = next((o for o in outcomes if o.violation and o.violation.invariant == invariant), None)
    assert found, f"no seed breaks: {invariant}"
    assert simulate(found.seed).describe() == found.describe()
    assert f"--seed {found.seed}" in found.describe()
