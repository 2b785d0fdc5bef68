"""From a seed to a life of a cluster: deploys and faults, then calm, then a deploy that must mend all."""

from dataclasses import dataclass, replace

from tests.simulation import faults, members
from tests.simulation.deploy import settings_of
from tests.simulation.rank import FLAWS
from tests.simulation.referee import LEAVES, NEVER_LOST, RECOVERS, TRUTHFUL, Violation, name_of
from tests.simulation.world import World

TESTED_SEEDS = range(200)  # They must find every fault of test_planted.py.
SIZES = (4, 2, 4, 2, 4, 2, 4, 3, 4, 1, 2, 3, 1, 5, 6, 7, 8)
# About how many steps of each kind one switch takes.
_STEPS = {"call": 200, "disk": 70, "run": 80, "program": 25}
_DEPLOYS = {"upgrade": 8, "serve": 4, "rollback": 3, "restart": 2, "stop": 2, "status": 4}
_PROFILES = (None, None, None, None, "a", "a", "b")
_STEADY_SECONDS = 20
# For a trial to run out, and for the launch before it to start.
_RECOVERY_SECONDS = 300


@dataclass
class Outcome:
    seed: int
    violation: Violation | None
    lines: list

    def describe(self, last=40):
        """All that was done to the cluster, and its last lines in full."""
        earlier = [line for line in self.lines[:-last] if "  fault: " in line or "  owner: " in line]
        replay = f"Replay it: python -m tests.simulation --seed {self.seed}"
        return "\n".join(
            [f"Seed {self.seed} breaks: {self.violation}", *earlier, *self.lines[-last:], replay]
        )


def simulate(seed):
    with World(seed, SIZES[seed % len(SIZES)]) as world:
        try:
            _live(world)
            _settle(world)
            _mend(world)
        except Violation as violation:
            return Outcome(seed, violation, world.lines)
        return Outcome(seed, None, world.lines)


def failure_of(seed):
    """What a worker process sends back: nothing, or the invariant, the seed and the trace."""
    outcome = simulate(seed)
    return outcome.violation and (outcome.violation.invariant, seed, outcome.describe())


def _live(world):
    random = world.random
    world.lab = world.lab.setting(max_restarts=random.choice((0, 1, 3, 3)))
    if random.random() < 0.3:
        world.lab = replace(world.lab, is_tight=True).setting(dense_bits=8)
    if random.random() < 0.9:
        world.run("serve")
    for _ in range(random.randint(1, 5)):
        if random.random() < 0.75:
            _start_deploy(world)
        for _ in range(random.choice((0, 1, 1, 2, 2, 3))):
            _plan_fault(world)
        # A short wait lets two controllers meet.
        world.wait(random.choice((2, 15, 30, 30, 45, 90)))


def _start_deploy(world):
    kind = _choose(world, _DEPLOYS)
    if kind in ("serve", "upgrade"):
        _edit_lab(world)
    # An owner may also edit the hosts, and then run another deploy than serve.py.
    if world.random.random() < (0.3 if kind in ("serve", "upgrade") else 0.1):
        world.random.choice((members.grow, members.shrink, members.swap))(world)
    lab = world.lab
    hosts = " ".join(host.name for host in lab.hosts)
    chosen = f"{lab.release}, {lab.artifact}, {dict(lab.settings)} as profile {lab.profile}"
    world.trace("owner", f"{kind} with {chosen} on {hosts}")
    world.start(kind)


def _edit_lab(world):
    random, lab = world.random, world.lab
    number = len(world.deploys) + 2
    edit = _choose(
        world, {"release": 8, "flaw": 7, "model": 1, "timeout": 3, "order": 1, "port": 0.5, "none": 2}
    )
    if edit == "release":
        lab = replace(lab, release=f"r{number}")
    elif edit == "flaw":
        lab = replace(lab, release=f"r{number}-{random.choice(FLAWS)}")
    elif edit == "model":
        lab = replace(lab, artifact=f"m{number}")
    elif edit == "timeout":
        lab = lab.setting(hang_timeout=random.choice((10, 10, 20, 60, 700)))
    elif edit == "order":
        lab = replace(lab, hosts=tuple(random.sample(lab.hosts, len(lab.hosts))))
    elif edit == "port":
        lab = lab.setting(watch_port=29510 + number)
    world.lab = replace(lab, profile=_PROFILES[number % len(_PROFILES)])


def _plan_fault(world):
    """It strikes at a time, or just before one step of the real code, and then mostly on that host."""
    random = world.random
    fault = _choose(world, faults.WEIGHTS)
    other = random.choice(world.lab.hosts)
    if random.random() < 0.5:
        delay = random.uniform(0, 20)
        world.loop.later(delay, lambda: faults.strike(world, fault, other))
        world.last_planned_fault = max(world.last_planned_fault, world.loop.now + delay)
        return
    kind = random.choice(list(_STEPS))
    is_aimed = random.random() < 0.7
    count = random.randint(1, _STEPS[kind])
    world.trap(kind, count, lambda host: faults.strike(world, fault, host if is_aimed else other))


def _choose(world, weights):
    return world.random.choices(list(weights), list(weights.values()))[0]


def _settle(world):
    """Lets the faults end, with no controller."""
    world.clear_traps()
    world.wait(max(0, world.last_planned_fault - world.loop.now) + 0.1)
    faults.kill_controllers(world, None)
    world.wait(max(0, world.referee.last_fault - world.loop.now) + 0.1)
    world.overloaded_until = 0
    world.trace("owner", "the faults have ended")
    meeting = _await_outcome(world)
    if meeting and world.random.random() < 0.3:
        faults.strike(world, faults.cut_all_power, world.lab.hosts[0])
        world.wait(world.referee.last_fault - world.loop.now + 0.1)
        again = _await_outcome(world)
        if again and name_of(again.launch) != name_of(meeting.launch) and not world.referee.has_lost_records:
            raise Violation(NEVER_LOST, f"{again.launch['release']} serves after a power cut")


def _longest_hang(world):
    return max(settings_of(deploy.lab.settings).hang_timeout for deploy in (*world.deploys, world))


def _await_outcome(world):
    deadline = world.loop.now + _RECOVERY_SECONDS + 2 * _longest_hang(world)
    said = ""
    while world.loop.now < deadline:
        meeting = world.serving
        world.wait(_STEADY_SECONDS if meeting else 10)
        if meeting and meeting.is_stepping and world.referee.is_allowed(meeting.launch):
            return meeting
        if not (meeting or world.meetings):
            said = world.run("status").output
            if _is_explained(world, said):
                return None
    serving = world.serving and world.serving.launch["release"]
    raise Violation(RECOVERS, f"{serving or 'nothing'} serves, and status.py says: {said}")


def _is_explained(world, said):
    """The reason must be one that the schedule has really given."""
    referee = world.referee
    if said.startswith("stopped"):
        return referee.may_be_stopped or referee.has_lost_records or referee.has_new_host
    allowed = min(settings_of(deploy.lab.settings).max_restarts for deploy in world.deploys)
    may_give_up = referee.engine_failures > allowed or referee.has_new_host
    if "gave up" in said:
        return may_give_up
    # Only rank 0 knows the reason, and it has left the inventory.
    if "the address of rank 0" in said:
        return may_give_up or referee.may_be_stopped or referee.has_lost_records
    if referee.has_lost_records and ("is damaged" in said or "state is lost" in said):
        return True
    return referee.has_new_host and ("waiting for rank" in said or "no watchdog at work" in said)


def _mend(world):
    for host in world.lab.hosts:
        host.next_rank_is_wrong = False
    world.wait(3600, lambda: not world.running_deploys)
    serving = world.serving
    is_sound = serving and "-" not in serving.launch["release"]
    release, artifact = name_of(serving.launch) if is_sound else ("r99", world.lab.artifact)
    # The answers on record may be those of a rank that was wrong.
    world.lab = replace(world.lab, release=release, artifact=artifact)
    world.lab = world.lab.setting(logprob_tolerance=5, release_retry=True)
    world.trace("owner", f"serve with {release}, to mend all")
    deploy = world.run("serve")
    if "holds the lock" in deploy.output:
        world.wait(121)
        deploy = world.run("serve")
    if deploy.exit_status:
        raise Violation(RECOVERS, f"serve.py fails with no fault left: {deploy.output}")
    status = world.run("status")
    if status.exit_status or status.status.profile != world.lab.profile:
        raise Violation(RECOVERS, f"after serve.py, status.py says: {status.output}")
    _judge_history(status.status.history, release)
    if not world.wait(_longest_hang(world), lambda: not _running_outside(world)):
        raise Violation(LEAVES, f"{_running_outside(world)[0].name} still runs a rank")


def _judge_history(history, release):
    if any(entry.outcome in ("open", "unknown") for entry in history):
        raise Violation(TRUTHFUL, "the history has a trial without an end")
    last = [entry for entry in history if entry.outcome == "proved" or entry.cause == "stop"][-1]
    if last.release != release:
        raise Violation(TRUTHFUL, f"{release} serves, and the history ends with {last}")


def _running_outside(world):
    outside = [host for host in world.hosts if host not in world.lab.hosts]
    return [host for host in outside if host.rank and not host.rank.ended]
