"""One run of a controller. The real roles plan it and carry it out."""

import traceback
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from sparkfleet import serving
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import KnownModel, Network, StagedArtifact, StagedRelease
from sparkfleet.models import assumed
from sparkfleet.release import steps
from sparkfleet.release.plan import Change, Conclusion, Problem, Run, role
from sparkfleet.remote.channel import Unreachable
from sparkfleet.remote.node import Node, Session
from sparkfleet.remote.parallel import each
from sparkfleet.site.profiles import Profile
from sparkfleet.site.settings import Settings
from sparkfleet.site.stack import load_stack
from sparkfleet.status import findings
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.system import base
from tests.sandbox.lab import PROJECT
from tests.simulation import checks
from tests.simulation.host import EPOCH
from tests.simulation.ssh import Channel

ROLES = {
    "serve": serving.serve,
    "upgrade": serving.upgrade,
    "rollback": serving.rollback,
    "restart": serving.restart,
    "stop": serving.stop,
    "forget": serving.forget,
    "status": serving.serve,
}


@dataclass(frozen=True)
class Lab:
    """What the inventory and the stack say."""

    hosts: tuple
    name: str = "lab"
    release: str = "r1"
    artifact: str = "m1"
    settings: tuple = ()
    profile: str | None = None  # that the release, the artifact and the settings stand for
    is_tight: bool = False  # so that the checks have no room beside the serving ranks

    def setting(self, **values):
        return replace(self, settings=tuple((dict(self.settings) | values).items()))


@cache
def settings_of(values):
    usual = {"api_host": "0.0.0.0", "api_key": "a-simulated-key", "keep": 0, "max_restarts": 3}
    times = {"start_timeout": 60, "hang_timeout": 20, "drain_timeout": 10}
    return Settings(**usual | times | dict(values))


@cache
def _sandbox_stack():
    return load_stack(PROJECT / "inventories/stacks/sandbox.toml")


@cache
def _stack(release):
    """Its vLLM has the release's name for a version."""
    stack = _sandbox_stack()
    vllm = stack.sources["vllm"].model_copy(update={"version": release})
    return stack.model_copy(update={"sources": {"vllm": vllm}})


@cache
def _model():
    return assumed("cpu")


class Killed(Exception):
    """Unwinds a controller. It is no SparkfleetError, so that the real code cannot handle it."""


class Deploy:
    def __init__(self, world, kind):
        self.world, self.kind, self.lab = world, kind, world.lab
        self.name = f"{kind} {len(world.deploys) + 1}"
        self.began = world.loop.now
        self.plan = []  # the summary of each change
        self.lines = []
        self.tokens = []
        self.exit_status = self.status = self.silent_since = None
        self.planned_at = -1
        self.is_killed = self.is_over = self.is_disturbed = self.has_reached_all = False
        self._paused_until = 0
        self._channels = []
        world.deploys.append(self)
        world.loop.spawn_in_gevent(self._main)

    @property
    def output(self):
        return "\n".join(self.lines)

    def kill(self):
        self.is_killed = True
        for channel in self._channels:
            channel.close()

    def pause(self, seconds):
        """As when a laptop is closed: its connections stay open and fall silent."""
        self._paused_until = self.world.loop.now + seconds
        if self.silent_since is None:
            self.silent_since = self.world.loop.now

    def sleep(self, seconds):
        self.world.loop.sleep(seconds)
        while not self.is_killed and self.world.loop.now < self._paused_until:
            self.world.loop.sleep(5)
        if self.is_killed:
            raise Killed
        self.silent_since = None

    def say(self, text):
        self.lines.append(text)
        self.world.trace(self.name, text.strip().partition("\n  curl")[0])

    def _main(self):
        self.world.referee.began(self)
        try:
            self._run()
            self.exit_status = int(bool(self.status and not self.status.ok))
        except Killed:
            pass
        except SparkfleetError as error:
            self.say(f"error: {error}")
            self.exit_status = 1
        except Exception:
            self.world.referee.fail("no traceback", f"{self.name}: {traceback.format_exc()}")
        self.world.trace(self.name, f"ends with {self.exit_status}")
        self.world.referee.ended(self)
        self.kill()
        self.is_over = True

    def _run(self):
        cluster = self._reach()
        self.has_reached_all = cluster.complete
        run = Run([cluster], dry=self.kind == "status")
        run.say = run.warn = run.conclude = self.say
        run.now = lambda: self.world.loop.now
        run.wall_clock = lambda: EPOCH + self.world.loop.now
        run.operator = lambda: self.name
        run.sleep = self.sleep
        run.new_token = self._new_token
        roles = [ROLES[self.kind]]
        if self.kind == "status":
            steps.plan(
                run, [role("Staging")(self._stage), *roles, role("Status")(self._report)], lenient=True
            )
            return
        if not cluster.nodes or (cluster.unreachable and roles[0].needs_all):
            raise SparkfleetError("Nothing was changed, since not every host answers.")
        cluster.nodes[0].lock(self.name)
        each(cluster.nodes[1:], lambda node: node.lock(self.name))
        if self.kind in ("serve", "upgrade"):
            roles.insert(0, role("Staging")(self._stage))
        self._carry_out(run, steps.plan(run, roles, lenient=False))

    def _carry_out(self, run, planned):
        for note in planned[-1].notes:
            self.say(note.text)
        if problems := [item.message for item in run.items if isinstance(item, Problem)]:
            raise SparkfleetError("\n".join(["Nothing was changed, because:", *problems]))
        self.plan = list(dict.fromkeys(change.summary for change in planned[-1].changes))
        for summary in self.plan:
            self.say(f"~ {summary}")
        self.planned_at = self.world.loop.now
        self.world.referee.planned(self)
        for step in planned:
            step.execute()
        for item in run.items:
            if isinstance(item, Conclusion):
                self.say(item.text)

    def _reach(self):
        settings = settings_of(self.lab.settings)
        members = {host.name: settings for host in self.lab.hosts}
        profile = self.lab.profile and Profile(self.lab.profile, Path(), {})
        cluster = Cluster(self.lab.name, _stack(self.lab.release), members, [], profile=profile)
        for rank, host in enumerate(self.lab.hosts):
            node = Node(host.name, rank, settings, Session(lambda *_, host=host: self._connect(host)))
            try:
                node.open()
                cluster.nodes.append(node)
            except Unreachable as error:
                cluster.unreachable[host.name] = str(error)
        return cluster

    def _connect(self, host):
        if self.is_killed:
            raise Killed
        if not (host.is_on and host.has_ssh):
            raise Unreachable("no SSH connection.")
        self._channels.append(Channel(self, host))
        return self._channels[-1]

    def _stage(self, run):
        """Stands for all the roles that come before serving."""
        [cluster] = run.clusters
        yield StagedRelease(cluster, self.lab.release)
        yield StagedArtifact(cluster, lambda: self.lab.artifact)
        yield KnownModel(cluster, _model)
        yield Network(cluster, {host.name: host.address for host in self.lab.hosts}, {})
        if self.lab.is_tight:
            yield from checks.values(self, cluster)
        if not run.dry:
            for node in cluster.nodes:
                yield Change([node], "stage", node.action(base.prepare))

    def _report(self, run):
        self.status = findings.examine(run, run.clusters[0])
        for line in (
            self.status.endpoint.message,
            *filter(None, [self.status.last_switch]),
            *self.status.problems,
            *self.status.drift,
        ):
            self.say(line)
        for node in self.status.nodes:
            for detail in node.details.values():
                self.say(f"{node.name}: {detail}")
        return ()

    def _new_token(self):
        self.tokens.append(self.world.new_token())
        return self.tokens[-1]
