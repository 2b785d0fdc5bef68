"""What NCCL, Gloo and vLLM must be told about this node's network, worked out at each start."""

import time

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.fabric import addresses, connectx, nccl
from sparkfleet_runtime.node.fabric.connectx import Port
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.state import Launch

# After a boot, the links may be a while behind the management network.
WAIT_SECONDS = 60


def for_rank(layout: Layout, launch: Launch, rank: int) -> dict[str, str]:
    address = launch["addresses"][rank]
    cuda = launch["device"] == "cuda"
    size = len(launch["addresses"])
    ports = _ready_ports(launch) if cuda and size > 1 else []
    interface = _holder(address) if size > 1 else "lo"
    if size == 2:
        ports = _on_one_cable(ports, interface)

    variables = {
        "VLLM_HOST_IP": address,
        "GLOO_SOCKET_IFNAME": interface,
        "TP_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",  # without the sign, names are prefixes
        "NCCL_SOCKET_FAMILY": "AF_INET",
    }
    if cuda and (library := launch["nccl"]):
        # vLLM loads NCCL by path, and torch by name.
        variables |= {"VLLM_NCCL_SO_PATH": library, "LD_PRELOAD": library}
    if ports:
        variables |= nccl.RDMA | {"NCCL_IB_HCA": "=" + ",".join(str(port["rdma"]) for port in ports)}
    if ports and launch["ring"]:
        prefix = min(int(port["addresses"][0].partition("/")[2]) for port in ports)
        variables |= nccl.TRIANGLE if size == 3 else nccl.RING
        variables["NCCL_IB_SUBNET_PREFIX_LEN"] = str(prefix)
    return variables


def _on_one_cable(ports: list[Port], interface: str) -> list[Port]:
    """A pair uses the cable on which its ranks meet. The other socket may lead to a node that has left."""
    sockets = {port["socket"] for port in ports if port["name"] == interface}
    return [port for port in ports if port["socket"] in sockets] or ports


def _holder(address: str) -> str:
    for interface in addresses.interfaces():
        if address in map(addresses.bare, interface["addresses"]):
            return interface["name"]
    raise SparkfleetError(f"no interface has {address}. Check the cable, or run deploys/serve.py.")


def _ready_ports(launch: Launch) -> list[Port]:
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        ports = connectx.ports(addresses.interfaces())
        if not (launch["rdma"] and (lack := _lack(ports, launch["ring"]))):
            return [port for port in ports if port["carrier"] and port["roce"]]
        if time.monotonic() > deadline:
            raise SparkfleetError(f"{lack} To start without this check, add rdma to sparkfleet_skip_checks.")
        time.sleep(1)


def _lack(ports: list[Port], ring: bool) -> str | None:
    cabled = [port for port in ports if port["carrier"]]
    addressed = [port for port in cabled if port["addresses"]]
    needed = 2 if ring else 1
    if len({port["socket"] for port in cabled}) < needed:
        return f"{'a' if cabled else 'every'} ConnectX socket is without a link. Check the cables."
    if len({port["socket"] for port in addressed}) < needed:
        return "a cabled ConnectX socket has no address. Run deploys/serve.py."
    if deaf := [port["name"] for port in addressed if not port["roce"]]:
        return f"{deaf[0]} has no RoCE v2 GID for its address. Take the link down and up, or reboot."
    return None
