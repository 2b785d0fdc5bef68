"""The invariants. They are judged by what the ranks do and what the deploys print, never by our records."""

import re

from tests.simulation.deploy import settings_of
from tests.simulation.rank import flaw_of

APART = "ranks of different launches never meet"
STAYS_STOPPED = "a stopped cluster stays stopped"
NEVER_LOST = "the last proved launch and its files are never lost"
LEFT_ALONE = "a healthy cluster is never restarted"
RECOVERS = "once the faults end, a proved launch serves, or status.py names the reason"
TRUTHFUL = "what a deploy printed, and its exit status, are true"
WALLED = "no rank starts without the firewall"
LEAVES = "a node that has left stops its rank"
ROOM = "a check that was put off never begins beside a rank"

_RESTARTS = re.compile(r"serving restarts|may restart|(^|, then )start |^stop ")
_STATUS_SECONDS = 20


class Violation(Exception):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


def name_of(launch):
    return launch["release"], launch["artifact"]


class Referee:
    def __init__(self, world):
        self.world = world
        self.violation = None
        self.is_watching = True
        self.proved = None  # the name of the launch that a deploy last said serves
        self.tried = {}  # the deploys that have tried each sound launch since then
        self.is_stopped = False
        # What may rightly keep the cluster down, until a deploy has made it serve.
        self.may_be_stopped = True
        self.rank_faults = 0
        self.engine_failures = 0  # the faults that a watchdog may rightly count towards giving up
        self.has_new_host = False
        self.damage = []  # the host of each damaged file
        self._disturbed_until = -1
        self.last_fault = -1
        self._may_restart = set()  # meetings
        self._started_in_a_switch = set()  # ranks, which may meet only after that deploy was killed
        self._settled_tokens = set()
        self._witnessed = {}  # the meetings that were healthy while each deploy ran
        self._at_start = {}  # the meeting, and its frozen ranks, when each deploy began
        self._placement = None

    def fail(self, invariant, detail):
        if self.is_watching and not self.violation:
            self.violation = Violation(invariant, detail)

    @property
    def has_lost_records(self):
        """A node keeps two copies, so only damage to two of its files may cost anything."""
        return len(self.damage) > len(set(self.damage))

    def is_allowed(self, launch):
        return name_of(launch) == self.proved or name_of(launch) in self.tried or self.has_lost_records

    # What the faults tell.

    def struck(self, seconds=0, harms_ranks=False):
        now = self.world.loop.now
        self.last_fault = max(self.last_fault, now + seconds)
        if harms_ranks:
            self.rank_faults += 1
            # A watchdog may act a moment after the harm has ended.
            self._disturbed_until = max(self._disturbed_until, now + seconds + 15)
        self.look()

    # What the ranks tell.

    def look(self):
        meeting = self.world.serving
        if not meeting:
            return
        for seen in self._witnessed.values():
            seen.append(meeting)
        if self.is_stopped:
            self.fail(STAYS_STOPPED, f"{meeting.launch['release']} serves")

    def started(self, rank):
        if not rank.host.has_firewall:
            self.fail(WALLED, rank.host.name)
        if self._is_switching():
            self._started_in_a_switch.add(rank)

    def joined(self, rank):
        meeting = rank.meeting
        if rank.launch["token"] != meeting.launch["token"]:
            self.fail(APART, f"{rank.launch['release']} met {meeting.launch['release']}")
        if not flaw_of(rank.launch) and not self.is_allowed(rank.launch):
            self.fail(NEVER_LOST, f"{name_of(rank.launch)} starts, though {self.proved} was proved since")
        if self._is_switching() or rank in self._started_in_a_switch:
            self._may_restart.add(meeting)
        self.look()

    def stopping(self, rank):
        meeting = rank.meeting
        if not (meeting and meeting.is_healthy) or meeting in self._may_restart:
            return
        is_on_trial = meeting.launch["token"] not in self._settled_tokens
        if not (is_on_trial or self.has_lost_records or self.world.loop.now < self._disturbed_until):
            self.fail(LEFT_ALONE, f"{rank.host.name} stops its rank")

    def deleting(self, host, id):
        serving = self.world.serving
        if serving and id in name_of(serving.launch):
            self.fail(NEVER_LOST, f"{host.name} deletes {id}, which serves")
        elif (
            self.proved
            and id in self.proved
            and not self.has_lost_records
            and len({deploy for deploys in self.tried.values() for deploy in deploys}) < 2
        ):
            self.fail(NEVER_LOST, f"{host.name} deletes {id}, to which rollback.py would return")

    # What the controllers tell.

    def began(self, deploy):
        self._witnessed[deploy] = []
        meeting = next((meeting for meeting in self.world.meetings if meeting.is_complete), None)
        frozen = [number for number, rank in meeting.ranks.items() if rank.is_frozen] if meeting else []
        self._at_start[deploy] = (meeting, frozen)
        self.look()

    def planned(self, deploy):
        if self._restarts(deploy):
            self._may_restart.update(self.world.meetings)
        if deploy.kind in ("serve", "rollback"):
            self.is_stopped = False
        if deploy.kind == "stop" or self._placement_of(deploy.lab) != self._placement:
            self.may_be_stopped = True

    def trying(self, deploy, launch):
        """A launch that answers wrongly can be told only from an earlier one of the same model."""
        if (launch["addresses"], launch["watch_port"]) != self._placement:
            self.may_be_stopped = True
        models = {name[1] for name in (self.proved, *self.tried) if name}
        has_answers = self.proved and not (self.has_new_host or self.has_lost_records)
        cannot_tell = not has_answers or models != {launch["artifact"]} or deploy.kind == "rollback"
        if not flaw_of(launch) or (flaw_of(launch) == "wrong" and cannot_tell):
            self.tried.setdefault(name_of(launch), []).append(deploy)

    def checking(self, deploy):
        """A controller that was paused may be too late, which it learns when it renews its hold."""
        beside = [host.name for host in deploy.lab.hosts if host.rank and not host.rank.ended]
        if beside and not deploy.is_disturbed:
            self.fail(ROOM, f"{deploy.name} checks beside the rank of {beside[0]}")

    def ended(self, deploy):
        witnessed = self._witnessed.pop(deploy)
        if deploy.exit_status is None:
            return
        if deploy.kind == "status":
            self._judge_status(deploy, witnessed)
        elif deploy.kind == "stop":
            self._judge_stop(deploy)
        elif deploy.kind == "forget":
            return  # It says nothing of what serves.
        elif deploy.exit_status == 0:
            self._judge_success(deploy, witnessed)
        else:
            self._judge_failure(deploy, witnessed)

    def _judge_stop(self, deploy):
        if deploy.exit_status or self._has_rival(deploy):
            return
        if self.world.serving:
            self.fail(TRUTHFUL, f"{deploy.name} exits 0, and the cluster serves")
        self.is_stopped = True

    def _judge_success(self, deploy, witnessed):
        endpoint = re.search(r"serves \S+ at http://([\d.]+):", deploy.output)
        if not endpoint:
            if deploy.kind != "upgrade" or not self.may_be_stopped:
                self.fail(TRUTHFUL, f"{deploy.name} exits 0 and names no endpoint")
            return
        if deploy.kind in ("rollback", "restart"):
            release = re.search(r"with vllm ([\w-]+)", deploy.plan[-1])[1]
        else:
            release = deploy.lab.release
        fitting = [meeting for meeting in witnessed if meeting.launch["release"] == release]
        if not fitting or fitting[-1].head.host.address != endpoint[1]:
            self.fail(TRUTHFUL, f"{deploy.name} exits 0, and {release} did not serve at {endpoint[1]}")
            return
        meeting = fitting[-1]
        if not self.is_allowed(meeting.launch):
            self.fail(TRUTHFUL, f"{deploy.name} exits 0 with {release}, which is flawed")
        if not self._has_rival(deploy):
            self._note_proved(deploy, meeting)

    def _note_proved(self, deploy, meeting):
        self.proved, self.tried = name_of(meeting.launch), {}
        self._settled_tokens.add(meeting.launch["token"])
        self._may_restart.discard(meeting)
        self._placement = (meeting.launch["addresses"], meeting.launch["watch_port"])
        self.may_be_stopped = False
        if self.last_fault < deploy.began and deploy.tokens:
            self.rank_faults = self.engine_failures = 0
            self.has_new_host = False
            self.damage = []

    def _judge_failure(self, deploy, witnessed):
        if claim := re.search(r"vllm ([\w-]+)(, which serves again| still serves)", deploy.output):
            if not any(meeting.launch["release"] == claim[1] for meeting in witnessed):
                self.fail(TRUTHFUL, f"{deploy.name} says that {claim[1]} serves, which it did not")
            for name, deploys in list(self.tried.items()):
                if set(deploys) == {deploy} and not self._has_rival(deploy):
                    del self.tried[name]
        if "ranks are stopped" in deploy.output and not self._has_rival(deploy):
            if self.world.serving:
                self.fail(TRUTHFUL, f"{deploy.name} says that the ranks are stopped, and they serve")
            self.is_stopped = True

    def _judge_status(self, deploy, witnessed):
        if not deploy.status:
            if not deploy.is_disturbed:
                self.fail(TRUTHFUL, f"{deploy.name} prints no table")
            return
        if deploy.status.endpoint.healthy and not witnessed:
            self.fail(TRUTHFUL, f"{deploy.name} calls a cluster healthy that could not answer")
        meeting, frozen = self._at_start[deploy]
        is_calm = not deploy.is_disturbed and not self._has_rival(deploy)
        if is_calm and self.world.loop.now - deploy.began > _STATUS_SECONDS:
            self.fail(TRUTHFUL, f"{deploy.name} took {self.world.loop.now - deploy.began:.0f} s")
        is_reached = meeting and deploy.has_reached_all and meeting.head.host in deploy.lab.hosts
        if not (is_calm and is_reached and meeting.launch["token"] in self._settled_tokens):
            return
        if self.has_lost_records or meeting in self._may_restart or meeting.tokens < 3:
            return
        message = deploy.status.endpoint.message
        if meeting.is_healthy and self._disturbed_until < deploy.began and not deploy.status.endpoint.healthy:
            self.fail(TRUTHFUL, f"{deploy.name} says of a healthy cluster: {message}")
        is_only_fault = len(frozen) == 1 and self.rank_faults == 1
        if frozen and meeting.ranks[frozen[0]].host not in deploy.lab.hosts:
            return
        if is_only_fault and meeting.ranks[frozen[0]].is_frozen and f"rank {frozen[0]}" not in message:
            self.fail(TRUTHFUL, f"rank {frozen[0]} is frozen, and {deploy.name} says: {message}")

    def _has_rival(self, deploy):
        """Whether another deploy began to change hosts after this one had."""
        return any(other is not deploy and other.planned_at > deploy.began for other in self.world.deploys)

    def _is_switching(self):
        return any(self._restarts(deploy) for deploy in self.world.running_deploys)

    def _restarts(self, deploy):
        return any(_RESTARTS.search(summary) for summary in deploy.plan)

    def _placement_of(self, lab):
        return [host.address for host in lab.hosts], settings_of(lab.settings).watch_port
