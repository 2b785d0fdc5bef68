"""The controller's channel to a node's agent.

Functions that take a machine run as they are. The others belong to roles that are not simulated, or to the
kernel's lock, and have stand-ins here.
"""

import json
from importlib import import_module

from sparkfleet.remote.bundle import bundle_digest
from sparkfleet.remote.channel import SILENT_SECONDS, Unreachable
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.lock import STALE_SECONDS
from sparkfleet_runtime.node.machine import takes_machine
from tests.simulation.host import UNITS, Process
from tests.simulation.loop import Ended


class Channel:
    ssh_connection = ""

    def __init__(self, deploy, host):
        self._deploy, self._host, self._world = deploy, host, host.world
        self._agent = Process(host)
        self._cut_since = None

    def call(self, module, function, root, args, kwargs):
        real = getattr(import_module(module), function)
        self._travel()
        try:
            if takes_machine(real):
                result = _as_json(real(self._agent.machine, *_as_json(args), **kwargs))
            else:
                result = getattr(self, f"_{module.rpartition('.')[2]}_{function}")(*args, **kwargs)
        except Ended:
            self._travel()
            raise
        except (SparkfleetError, OSError) as error:
            self._travel()
            raise SparkfleetError(str(error)) from None
        self._travel()
        return result

    def close(self):
        """The node learns of it only if it can be reached."""
        if self._host.has_ssh:
            self._agent.kill()
        else:
            self._fall_silent()

    def _fall_silent(self):
        if self._cut_since is None:
            self._cut_since = self._world.loop.now

    def _travel(self):
        self._world.step("call", self._host)
        self._deploy.sleep(self._world.random.uniform(0.001, 0.01))
        waited = 0
        while self._cut_since is None and not (self._host.has_ssh and self._host.is_on):
            self._deploy.sleep(2)
            waited += 2
            if waited > SILENT_SECONDS:
                self._fall_silent()
        if self._cut_since is not None or not self._agent.is_alive:
            raise Unreachable("the connection was lost.")

    def _holds_on(self):
        since = self._deploy.silent_since if self._cut_since is None else self._cut_since
        return self._agent.is_alive and (since is None or self._world.loop.now - since <= STALE_SECONDS)

    def _lock_acquire(self, holder):
        other = self._host.lock_holder
        if other and other._holds_on():
            raise SparkfleetError("another deploy holds the lock.")
        if other:
            other._agent.kill()
        self._host.lock_holder = self

    def _facts_gather(self, connection):
        return {"kernel": "6.17", "entry_address": None, "ssh_address": self._host.address}

    def _root_faults(self):
        return []

    def _base_agent_digest(self):
        return bundle_digest()

    def _base_prepare(self):
        for kind, id in (("releases", self._deploy.lab.release), ("artifacts", self._deploy.lab.artifact)):
            if self._host.storage.is_full and id not in self._host.staged[kind]:
                raise SparkfleetError("No space left on device")
            self._host.stage(kind, id)

    def _units_install(self):
        self._host.units = UNITS
        self._host.start_watchdog()

    def _staged_require_staged(self, launch):
        self._world.referee.trying(self._deploy, launch)
        if not self._host.holds(launch):
            raise SparkfleetError("it is not complete, so nothing was switched.")

    def _staged_newest(self, kind):
        return self._host.staged[kind][::-1]

    def _releases_inspect(self, id):
        return {"complete": id in self._host.staged["releases"], "drift": {}, "patches": []}

    def _releases_record_of(self, id):
        """Only a launch without a label needs it."""

    def _store_inspect(self, id):
        return {"complete": id in self._host.staged["artifacts"], "drifted": []}

    def _store_verify(self, id):
        return [] if id in self._host.staged["artifacts"] else ["model.safetensors"]

    def _store_files_of(self, id):
        """Copying from a peer is not simulated, so an artifact that one node lacks is lost."""

    def _subject_describe(self, id):
        return {"config": {}, "weight_bytes": 10**11, "is_untrained": False}

    def _subject_template(self, id, own):
        return {"reasons": True, "takes_effort": True}

    def _releases_prune(self, kept):
        self._prune("releases", kept)

    def _store_prune(self, kept):
        self._prune("artifacts", kept)

    def _prune(self, kind, kept):
        """It lacks the real ones' last guard, so that a wrong list shows."""
        for id in [id for id in self._host.staged[kind] if id not in kept]:
            self._world.referee.deleting(self._host, id)
            self._host.staged[kind].remove(id)


def _as_json(value):
    return json.loads(json.dumps(value))
