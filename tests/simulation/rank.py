"""vLLM's ranks, which fail as the real ones do: each step needs all of them, and none can rejoin.

A release's name may end in a flaw: `crash` (a rank dies as it starts), `hang`, `wrong` or `nan`.
"""

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.serving import launch as launcher

FLAWS = ("crash", "hang", "wrong", "nan")


def flaw_of(launch):
    return launch["release"].partition("-")[2]


class Meeting:
    """The ranks that have connected to one rank 0."""

    def __init__(self, head):
        self.world, self.head, self.launch = head.host.world, head, head.launch
        self.ranks = {0: head}
        self.is_broken = False
        self.tokens = 0
        self.compiles_until = 0

    @property
    def is_complete(self):
        return len(self.ranks) == len(self.launch["addresses"])

    @property
    def is_healthy(self):
        if self.is_broken or not self.is_complete or flaw_of(self.launch) == "hang":
            return False
        return not any(rank.ended or rank.is_frozen or rank.is_cut_off for rank in self.ranks.values())

    @property
    def is_stepping(self):
        return self.is_healthy and self.world.loop.now >= self.compiles_until


class Rank:
    def __init__(self, host):
        self.host, self.world = host, host.world
        self.pid = self.world.random.randint(2, 1 << 22)
        self.launch = self.number = self.meeting = self.ended = None
        self.is_frozen = self.runs_compiler = False
        self.is_wrong, host.next_rank_is_wrong = host.next_rank_is_wrong, False
        self.world.loop.later(self.world.random.uniform(0.05, 0.5), self._read_launch)

    @property
    def is_cut_off(self):
        return bool(self.host.cut_from)

    def listens_at(self, port):
        is_head = self.number == 0 and self.meeting and not self.ended
        return bool(is_head and self.launch["master_port"] == port)

    def end(self, how):
        self.ended = self.ended or how
        self.world.referee.look()

    def _read_launch(self):
        if self.ended:
            return
        machine = self.world.outside_view(self.host)
        try:
            self.launch = launcher.chosen(machine)
            self.number = launcher.own_rank(machine.network, self.launch)
        except SparkfleetError:
            self.end("exited with status 1")
            return
        self.world.loop.later(self.world.random.uniform(1, 8), self._load)

    def _load(self):
        is_last = self.number == len(self.launch["addresses"]) - 1
        crashes = flaw_of(self.launch) == "crash" and is_last
        if crashes or self.host.storage.is_full or not self.host.holds(self.launch):
            self.end("exited with status 1")
        else:
            self._connect()

    def _connect(self):
        if self.ended:
            return
        peer = self.world.by_address.get(self.launch["addresses"][0])
        is_listening = (
            self.host.reaches(peer) and peer.rank and peer.rank.listens_at(self.launch["master_port"])
        )
        if self.is_frozen or not (self.number == 0 or is_listening):
            self.world.loop.later(1, self._connect)
            return
        self.meeting = Meeting(self) if self.number == 0 else peer.rank.meeting
        self.meeting.ranks.setdefault(self.number, self)
        self.world.referee.joined(self)


class RankUnit:
    """What systemd does with `sparkfleet-serve`."""

    def __init__(self, process):
        self._process, self._host = process, process.host

    def start(self):
        self.stop()
        rank = self._host.rank = Rank(self._host)
        self._process.world.referee.started(rank)
        self._process.step("program")

    def pid(self):
        self._process.run_program("systemctl")
        rank = self._host.rank
        return rank.pid if rank and not rank.ended else 0

    def stop(self):
        self._process.run_program("systemctl")
        rank = self._host.rank
        if rank and not rank.ended:
            self._process.world.referee.stopping(rank)
            rank.end("was ended by signal 9")

    def is_running(self, pid):
        rank = self._host.rank
        return bool(rank and rank.pid == pid and not rank.ended)

    def how_it_ended(self):
        if "systemctl" in self._host.failing:
            raise SparkfleetError("systemctl failed")
        return self._host.rank.ended if self._host.rank else "exited with status 1"

    def activity(self):
        rank = self._host.rank
        if not rank or rank.ended:
            return {"halted": False, "cpu_ticks": 0, "compiler": False}
        if rank.is_frozen:
            return {"halted": True, "cpu_ticks": 1, "compiler": False}
        # A rank that waits for another spins.
        ticks = int(self._process.world.loop.now * 100)
        return {"halted": False, "cpu_ticks": ticks, "compiler": rank.runs_compiler}

    def cache_times(self, layout):
        return [self._host.cache_time]

    def journal(self, since, until):
        return "A line of the engine's log.\n"
