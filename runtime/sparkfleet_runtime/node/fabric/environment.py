"""What NCCL, Gloo and vLLM must be told about this node's network, worked out at each start."""

from sparkfleet_runtime.node.fabric import addresses
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.state import Launch


def for_rank(layout: Layout, launch: Launch, rank: int) -> dict[str, str]:
    address = launch["addresses"][rank]
    interface = next(entry["interface"] for entry in addresses.survey(layout) if entry["address"] == address)
    sockets = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
    return {"VLLM_HOST_IP": address, **dict.fromkeys(sockets, interface)}
