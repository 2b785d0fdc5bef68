"""Four Sparks' networks as data, which answer the fabric role as nodes would."""

from sparkfleet import fabric
from sparkfleet.cluster.values import Network
from sparkfleet.fabric import netplan
from sparkfleet.release.plan import Change
from sparkfleet_runtime.node.fabric import arp
from tests.spark.host.firmware import PORTS
from tests.spark.planning import Plan


def interface(name, *addresses, **fields):
    usual = {"mac": "", "mtu": 1500, "up": True, "carrier": True, "wireless": False, "master": None}
    return {"name": name, "addresses": list(addresses), "addresses6": [], **usual, **fields}


def switch():
    return Cables([{"p1": "switch"}] * 4)


def ring(order=(0, 1, 2, 3)):
    return Cables([{"p0": order.index(rank), "p1": (order.index(rank) - 1) % 4} for rank in range(4)])


class Cables:
    def __init__(self, wires):
        """For each rank, the wire in each socket."""
        self.wires = [dict(own) for own in wires]
        self.nodes = [self._node(rank) for rank in range(4)]

    def plan(self, **settings):
        return Plan(self._answer, **{"fabric_subnet": "10.200.0.0/21"} | settings).of(fabric.links)

    def deploy(self, **settings):
        """Returns the network that was planned."""
        plan = self.plan(**settings)
        assert not plan.problems
        for change in plan.items(Change):
            change.action()
        return plan.run.find(Network, plan.cluster)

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

    def switched_off(self):
        for port in (port for rank in range(4) for port in self.ports(rank)):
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
            "network_manager": True,
            "arp_rules": arp.render(PORTS),
            "missing_packages": [],
        }

    def _answer(self, node, function, *args):
        return getattr(self, f"_{function.__name__}")(node.rank, *args)

    def _survey(self, rank):
        ports = [p | {"carrier": p["up"] and p["socket"] in self.wires[rank]} for p in self.ports(rank)]
        return self.nodes[rank] | {"ports": ports}

    def _far_ends(self, rank, port):
        wire = self.wires[rank].get(port["socket"])
        others = ((other, end) for other in range(4) if other != rank for end in self.ports(other))
        return [(other, end) for other, end in others if self.wires[other].get(end["socket"], "") == wire]

    def _neighbours(self, rank, names, *_):
        ports = (port for port in self.ports(rank) if port["name"] in names)
        return {port["name"]: sorted({other for other, _ in self._far_ends(rank, port)}) for port in ports}

    def _ping(self, rank, targets):
        def holds(interface, address):
            return any(own.startswith(f"{address}/") for own in interface["addresses"])

        def echo(source, address):
            if not source:
                found = (i for node in self.nodes for i in node["others"] if holds(i, address))
                return "ok" if any(not i.get("isolated") for i in found) else "none"
            near = next(port for port in self.ports(rank) if holds(port, source))
            far = next((end for _, end in self._far_ends(rank, near) if holds(end, address)), None)
            return "none" if not far else "ok" if min(near["mtu"], far["mtu"]) >= 9000 else "small"

        return [echo(**target) for target in targets]

    def _raise_links(self, rank, names):
        for port in self.ports(rank):
            port["up"] |= port["name"] in names

    def _configure(self, rank, text, wanted, retire, release):
        node = self.nodes[rank]
        node["own_netplan"] = text
        node["other_netplans"] = {k: v for k, v in node["other_netplans"].items() if k not in retire}
        for port in node["ports"]:
            if address := netplan.own_addresses(node).get(port["name"]):
                port.update(addresses=[address], mtu=9000)
            elif port["name"] in release:
                port["addresses"] = []
