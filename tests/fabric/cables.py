"""Sparks' networks as data, which answer the fabric role as nodes would."""

from sparkfleet import fabric
from sparkfleet.cluster.values import Network
from sparkfleet.release.plan import Change
from sparkfleet_runtime.node.fabric import arp
from sparkfleet_runtime.node.fabric.netplan import KEPT
from sparkfleet_runtime.node.serving import control
from tests.spark.host.firmware import PORTS
from tests.spark.planning import Plan


def interface(name, *addresses, **fields):
    usual = {"mac": "", "mtu": 1500, "up": True, "carrier": True, "wireless": False, "master": None}
    return {"name": name, "addresses": list(addresses), "addresses6": [], **usual, **fields}


def holds(interface, address):
    return any(own.startswith(f"{address}/") for own in interface["addresses"])


def switch(size=4):
    return Cables(on_switch(size))


def ring(order=(0, 1, 2, 3)):
    return Cables(in_ring(*order))


def on_switch(size):
    return [{"p1": "switch"}] * size


def in_ring(*order):
    return [{"p0": order.index(n), "p1": (order.index(n) - 1) % len(order)} for n in range(len(order))]


class Cables:
    """Machines go by their index. `members` lists those of the inventory, in the order of the ranks."""

    def __init__(self, wires):
        """For each machine, the wire in each socket."""
        self.nodes = []
        self.recable(wires)
        self.members = list(range(len(wires)))
        self.launches = {}  # each machine's last
        self.firewalls = {}  # for each machine that takes no connections, the tool that shows
        self.events = []  # drains, and ports that were taken down while they had a link and an address

    def recable(self, wires):
        self.wires = [dict(own) for own in wires]
        self.nodes += [self._node(machine) for machine in range(len(self.nodes), len(wires))]
        self.wires += [{} for _ in self.nodes[len(wires) :]]

    def plan(self, **settings):
        plan = Plan(self._answer, size=len(self.members), **{"fabric_subnet": "10.200.0.0/21"} | settings)
        for node in plan.cluster.nodes:
            machine = self.members[node.rank]
            node.facts["ssh_address"] = f"192.0.2.{11 + machine}"
            node.facts["rendezvous_addresses"] = self.launches.get(machine, [])
        return plan.of(fabric.links)

    def deploy(self, **settings):
        """Returns the network that was planned."""
        plan = self.plan(**settings)
        assert not plan.problems
        for change in plan.items(Change):
            change.action()
        return plan.run.find(Network, plan.cluster)

    def serve(self, **settings):
        """As `deploy`, and the members then serve a launch on that network."""
        network = self.deploy(**settings)
        self.launches |= {machine: list(network.rendezvous.values()) for machine in self.members}
        return network

    def numbers(self, machine):
        """The last two numbers of the address of each socket's first twin: "p0 0.1, p1 6.1"."""
        firsts = [port for port in self.ports(machine)[:2] if port["addresses"]]
        return ", ".join(f"{p['socket']} {p['addresses'][0][:-3].split('.', 2)[2]}" for p in firsts)

    def ports(self, rank, socket=None):
        return [port for port in self.nodes[rank]["ports"] if socket in (None, port["socket"])]

    def by_hand(self, subnets=2, **fields):
        for rank, wires in enumerate(self.wires):
            for socket, wire in wires.items():
                for twin, port in enumerate(self.ports(rank, socket)):
                    subnet = (0 if wire == "switch" else 2 * wire) + twin % subnets
                    address = f"172.16.{subnet}.{10 * rank + twin + 1}/24"
                    port.update({"addresses": [address], "mtu": 9000} | fields)
        return self

    def by_ip(self):
        """As `by_hand`, with addresses that no file holds."""
        self.by_hand()
        for node in self.nodes:
            node["transient"] = [address for port in node["ports"] for address in port["addresses"]]
        return self

    def switched_off(self):
        for port in (port for node in self.nodes for port in node["ports"]):
            port["up"] = False
        return self

    def _node(self, rank):
        ports = [
            interface(
                name, mac=f"02:00:00:00:0{rank}:0{n}", socket=name[-2:], speed=200000, rdma=rdma, roce=True
            )
            for n, (name, (_, rdma)) in enumerate(PORTS.items())
        ]
        others = [interface("lo", "127.0.0.1/8"), interface("docker0", "172.17.0.1/16")]
        return {
            "ports": ports,
            "others": [*others, interface("enP7s7", f"192.0.2.{11 + rank}/24")],
            "routes": [["default", "enP7s7"], ["192.0.2.0/24", "enP7s7"]],
            "own_netplan": "",
            "other_netplans": {},
            "transient": [],
            "network_manager": True,
            "arp_rules": arp.render(PORTS),
            "missing_packages": [],
        }

    def _answer(self, node, function, *args):
        name = "serving" if function is control.survey else function.__name__
        return getattr(self, f"_{name}")(self.members[node.rank], *args)

    def _serving(self, machine):
        launch = self.launches.get(machine, [])
        interfaces = self.nodes[machine]["ports"] + self.nodes[machine]["others"]
        rank = next((n for n, address in enumerate(launch) for i in interfaces if holds(i, address)), None)
        deployment = {"token": " ".join(launch)}
        return {
            "running": rank is not None,
            "watch": deployment | {"rank": rank, "phase": "serving"},
            "state": {"current": deployment, "trial": None, "previous": None},
        }

    def _drain(self, machine, deployment, limit):
        self.events.append(f"drain {machine}")
        return 0

    def _lone_address(self, machine):
        return f"127.83.0.{machine}"

    def _survey(self, rank):
        ports = [p | {"carrier": p["up"] and p["socket"] in self.wires[rank]} for p in self.ports(rank)]
        return self.nodes[rank] | {"ports": ports}

    def _far_ends(self, rank, port):
        wire = self.wires[rank].get(port["socket"])
        others = (
            (other, end) for other in range(len(self.nodes)) if other != rank for end in self.ports(other)
        )
        return [(other, end) for other, end in others if self.wires[other].get(end["socket"], "") == wire]

    def _neighbours(self, machine, sockets, *_):
        heard = {}
        for port in self.ports(machine):
            ends = self._far_ends(machine, port) if port["name"] in sockets else []
            senders = {(self.members.index(n), end["socket"]) for n, end in ends if n in self.members}
            heard[port["socket"]] = [{"rank": rank, "socket": socket} for rank, socket in sorted(senders)]
        return heard

    def _who_has(self, machine, questions):
        holders = {}
        for port in self.ports(machine):
            for address in questions.get(port["name"], []):
                ends = [end for _, end in self._far_ends(machine, port)]
                holders[address] = [end["mac"] for end in ends if holds(end, address) or end.get("proxy")]
        return holders

    def _ping(self, rank, targets):
        def echo(source, address):
            if not source:
                found = (i for node in self.nodes for i in node["others"] if holds(i, address))
                return "ok" if any(not i.get("isolated") for i in found) else "none"
            near = next(port for port in self.ports(rank) if holds(port, source))
            far = next((end for _, end in self._far_ends(rank, near) if holds(end, address)), None)
            return "none" if not far else "ok" if min(near["mtu"], far["mtu"]) >= 9000 else "small"

        return [echo(**target) for target in targets]

    def _listen(self, machine):
        return 40000 + machine

    def _close(self, machine, port):
        assert port == 40000 + machine

    def _connect(self, machine, targets, ports):
        sources = [target["source"] or f"192.0.2.{11 + machine}" for target in targets]
        return [a if port - 40000 in self.firewalls else None for a, port in zip(sources, ports, strict=True)]

    def _firewall(self, machine):
        return self.firewalls[machine]

    def _keep(self, machine, text):
        self.nodes[machine]["other_netplans"][str(KEPT)] = text
        self.nodes[machine]["transient"] = []

    def _note_ports(self, rank, names, retire):
        """Only a removal reads that record."""

    def _raise_links(self, rank, names):
        for port in self.ports(rank):
            port["up"] |= port["name"] in names

    def _configure(self, rank, text, wanted, retire, release):
        node = self.nodes[rank]
        node["own_netplan"] = text
        node["other_netplans"] = {k: v for k, v in node["other_netplans"].items() if k not in retire}
        node["routes"] = [route for route in node["routes"] if route[1] not in release]
        for port in node["ports"]:
            name = port["name"]
            if port["addresses"] and port["socket"] in self.wires[rank] and name in (*wanted, *release):
                self.events.append(f"cut {rank}")
            if name in wanted:
                port.update(addresses=[wanted[name]], mtu=9000)
            elif name in release:
                port["addresses"] = []
