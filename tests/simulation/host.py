"""A node: its power, clock, network and services, and the processes in which the real code runs."""

import json
import traceback
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.layout import MARK, Layout
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import units, watch
from tests.simulation.disk import Disk, Storage
from tests.simulation.engine import Engine
from tests.simulation.loop import Ended
from tests.simulation.rank import RankUnit

EPOCH = 1.8e9  # what wall clocks show when a schedule begins
LAYOUT = Layout(Path("/opt/sparkfleet"))
UNITS = units.render(LAYOUT)
_NETWORK_TIMEOUT = 2


class Host:
    def __init__(self, world, name, address):
        self.world, self.name, self.address = world, name, address
        self.is_on = True
        self.is_gone = False  # replaced by another
        self.booted = world.loop.now - 1000
        self.clock_offset = EPOCH
        self.storage = Storage(self)
        self.staged = {"releases": [], "artifacts": []}  # the newest last
        self.units = dict.fromkeys(UNITS, "")
        self.failing = set()  # the programs that fail
        self.cut_from = set()  # the hosts to which it cannot connect
        self.has_ssh = True
        self.has_firewall = False
        self.processes = []
        self.watchdog = None
        self.servers = {}  # the routes of each port
        self.lock_holder = None
        self.rank = None
        self.next_rank_is_wrong = False
        self.cache_time = 0

    def wall_time(self):
        return self.world.loop.now + self.clock_offset

    def reaches(self, other):
        return bool(other and other.is_on and other not in self.cut_from)

    def stage(self, kind, id):
        if id not in self.staged[kind]:
            self.staged[kind].append(id)
            self.storage.put(f"{LAYOUT.root}/{kind}/{id}/{MARK}", b"")

    def holds(self, launch):
        return launch["release"] in self.staged["releases"] and launch["artifact"] in self.staged["artifacts"]

    def power_off(self):
        if not self.is_on:
            return
        self.is_on = self.has_firewall = False
        for process in list(self.processes):
            process.kill()
        if self.rank:
            self.rank.end("lost its power")
        self.rank = None
        self.storage.lose_power()

    def power_on(self):
        if self.is_on or self.is_gone:
            return
        self.is_on = True
        self.booted = self.world.loop.now
        self.start_watchdog()

    def start_watchdog(self):
        if self.is_on and self.units[units.WATCH] and not self.watchdog:
            self.watchdog = Process(self)
            self.watchdog.spawn(self.watchdog.watch)


class Process:
    """It is its own clock, firewall and units, which need little."""

    def __init__(self, host):
        self.host, self.world = host, host.world
        self.is_alive = True
        self.machine = Machine(
            layout=LAYOUT,
            clock=self,
            disk=Disk(self),
            network=Network(self),
            firewall=self,
            rank=RankUnit(self),
            engine=Engine(self),
            units=self,
            spawn=self.spawn,
            new_token=self.world.new_token,
            log=lambda line: self.world.trace(host.name, line),
        )
        host.processes.append(self)

    def watch(self):
        watch.run(self.machine)
        self.kill()

    def kill(self):
        if not self.is_alive:
            return
        self.is_alive = False
        self.host.processes.remove(self)
        if self.host.watchdog is self:
            self.host.watchdog = None
            self.host.servers.clear()
            self.world.loop.later(1.2, self.host.start_watchdog)  # As systemd does.

    def spawn(self, function):
        def run():
            try:
                self.require_alive()
                function()
            except Ended:
                pass
            except Exception:
                self.world.referee.fail("no traceback", f"{self.host.name}: {traceback.format_exc()}")

        self.world.loop.spawn(run)

    def require_alive(self):
        if not self.is_alive:
            raise Ended

    def step(self, kind):
        self.require_alive()
        self.world.step(kind, self.host)
        self.require_alive()

    def run_program(self, name):
        self.step("program")
        self.sleep(self.world.random.uniform(0.02, 0.3))
        if name in self.host.failing:
            raise SparkfleetError(f"{name} failed")

    def sleep(self, seconds, alarms=None):
        self.world.loop.sleep(seconds, alarms)
        if not self.is_alive:
            raise Ended

    def monotonic(self):
        return self.world.loop.now - self.host.booted

    def time(self):
        return self.host.wall_time()

    def load(self, layout, launch, peers):
        self.run_program("nft")
        self.host.has_firewall = True

    def unload(self):
        self.host.has_firewall = False

    def installed(self):
        return self.host.units

    def watching(self):
        return bool(self.host.units[units.WATCH])


class Network:
    def __init__(self, process):
        self._process, self._host, self._world = process, process.host, process.world

    def is_own(self, address):
        return address == self._host.address

    def ask(self, addresses, port, path):
        answers = []
        delay = 0
        for address in addresses:
            peer = self._world.by_address.get(address)
            if not self._host.reaches(peer):
                answers.append(None)
                delay = _NETWORK_TIMEOUT
            elif route := peer.servers.get(port, {}).get(path):
                answers.append(json.loads(json.dumps(route())))
            else:
                answers.append(None)
        # Now and then an answer is stale by the time that it arrives.
        if not delay and self._world.random.random() < 0.03:
            delay = self._world.random.uniform(0, 1)
        if delay:
            self._process.sleep(delay)
        return answers

    def accepts(self, address, port):
        peer = self._world.by_address.get(address)
        if not self._host.reaches(peer):
            self._process.sleep(_NETWORK_TIMEOUT)
            return False
        return bool(peer.rank and peer.rank.listens_at(port))

    def publish(self, address, port, routes):
        self._host.servers[port] = routes
        return lambda: self._host.servers.pop(port)
