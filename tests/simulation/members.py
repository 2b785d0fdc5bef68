"""The owner's edits of the hosts in the inventory. Those that leave it stay switched on."""

from dataclasses import replace

from sparkfleet.site.fleet import MOST_HOSTS
from sparkfleet_runtime.node import state
from tests.simulation.host import LAYOUT, UNITS


def grow(world):
    for _ in range(world.random.choice((1, 1, 2, 4))):
        if len(world.lab.hosts) < MOST_HOSTS:
            _insert(world, _newcomer(world))


def shrink(world):
    """One host always stays. Nothing could tell a cluster that all of its hosts have left."""
    movable = [host for host in world.lab.hosts if host is not world.anchor]
    leaving = world.random.sample(movable, min(len(movable), world.random.choice((1, 1, 2, 7))))
    world.lab = replace(world.lab, hosts=tuple(host for host in world.lab.hosts if host not in leaving))


def swap(world):
    shrink(world)
    grow(world)


def from_another_cluster(world, name="other"):
    """A host whose serial is far ahead, and whose peers are not there."""
    host = world.add_host()
    launch = {"release": "foreign", "artifact": "theirs", "token": world.new_token(), "answers": []}
    launch |= {"addresses": [host.address, "198.51.100.2"], "args": [], "env": {}}
    launch |= {"served_name": "theirs", "api_port": 8000, "master_port": 29501, "watch_port": 29510}
    policy = {"start_timeout": 60, "hang_timeout": 20, "max_restarts": 3, "peers": [], "firewall": True}
    record = state.empty() | {"serial": 1000, "wanted": "running", "current": launch, "policy": policy}
    record["cluster"] = {"name": name, "id": world.new_token()}
    state.write(LAYOUT, record, _Preinstalled(host.storage))
    host.units = UNITS
    host.start_watchdog()
    return host


def _newcomer(world):
    former = [host for host in world.hosts if host not in world.lab.hosts and not host.is_gone]
    draw = world.random.random()
    if former and draw < 0.5:
        return world.random.choice(former)
    return from_another_cluster(world) if draw > 0.8 else world.add_host()


def _insert(world, host):
    hosts = list(world.lab.hosts)
    hosts.insert(world.random.choice((len(hosts), world.random.randint(0, len(hosts)))), host)
    world.lab = replace(world.lab, hosts=tuple(hosts))


class _Preinstalled:
    """A disk that is written at once, from outside the simulation."""

    def __init__(self, storage):
        self._storage, self._drafts = storage, {}

    def create(self, path, data, mode, group):
        self._drafts[path] = data

    def rename(self, old, new):
        self._storage.put(str(new), self._drafts.pop(old))

    def flush(self, path):
        pass

    remove = flush
