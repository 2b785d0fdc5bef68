"""One simulated cluster, with its controllers and its clients."""

import random
from dataclasses import replace

from tests.simulation.deploy import Deploy, Lab
from tests.simulation.host import Host, Process
from tests.simulation.loop import Loop
from tests.simulation.referee import Referee


class World:
    def __init__(self, seed=0, size=4):
        self.random = random.Random(seed)
        self.loop = Loop()
        self.referee = Referee(self)
        self.lines = []
        self.deploys = []
        self.hosts = []  # also those that were replaced
        self.by_address = {}
        self.overloaded_until = self.compiled_until = self.last_planned_fault = 0
        self.verdicts = {}  # of the early checks
        self.fails_in_eight_bits = 0.3  # how likely such a verdict is
        self._traps = []
        self.lab = Lab(tuple(self.add_host() for _ in range(size)))
        self.anchor = self.random.choice(self.hosts)  # the host that never leaves the inventory

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Greenlets that are left waiting would never be freed."""
        self.referee.is_watching = False
        self._traps.clear()
        for deploy in self.deploys:
            deploy.kill()
        for host in self.hosts:
            host.is_gone = True
            host.power_off()
        self.loop.run_out()

    @property
    def is_overloaded(self):
        return self.loop.now < self.overloaded_until

    @property
    def running_deploys(self):
        return [deploy for deploy in self.deploys if not deploy.is_over]

    @property
    def meetings(self):
        ranks = (host.rank for host in self.hosts if host.rank and not host.rank.ended)
        return [rank.meeting for rank in ranks if rank.number == 0 and rank.meeting]

    @property
    def serving(self):
        """The meeting that would answer a client, if there is one."""
        return next((meeting for meeting in self.meetings if meeting.is_healthy), None)

    def add_host(self, address=None):
        number = len(self.hosts) + 1
        host = Host(self, f"spark-{number}", address or f"192.0.2.{number}")
        self.hosts.append(host)
        self.by_address[host.address] = host
        return host

    def replace_host(self, old, address):
        old.is_gone = True
        old.power_off()
        del self.by_address[old.address]
        new = self.add_host(address)
        self.lab = replace(self.lab, hosts=tuple(new if host is old else host for host in self.lab.hosts))
        if old is self.anchor:
            self.anchor = new
        self.referee.has_new_host = True
        self.referee.struck(harms_ranks=True)
        return new

    def outside_view(self, host):
        """A machine that can only read."""
        process = Process(host)
        process.kill()
        return process.machine

    def new_token(self):
        return f"{self.random.getrandbits(64):016x}"

    def trace(self, who, text):
        if self.referee.is_watching:
            self.lines.append(f"{self.loop.now:7.1f}  {who}: {text}")

    def trap(self, kind, count, strike):
        """Calls `strike(host)` just before some host takes the count-th step of that kind from now."""
        self._traps.append([kind, count, strike])

    def clear_traps(self):
        self._traps.clear()

    def step(self, kind, host):
        for trap in list(self._traps):
            if trap[0] == kind:
                trap[1] -= 1
                if not trap[1]:
                    self._traps.remove(trap)
                    trap[2](host)

    def wait(self, seconds, until=None):
        """Raises the first violation."""
        referee = self.referee
        came = self.loop.run(seconds, lambda: referee.violation or (until and until()))
        if referee.violation:
            raise referee.violation
        return came

    def start(self, kind):
        return Deploy(self, kind)

    def run(self, kind):
        deploy = self.start(kind)
        if not self.wait(3600, lambda: deploy.is_over):
            self.referee.fail("deploys end", f"{deploy.name} still runs after an hour")
            self.wait(0)
        return deploy
