"""What NCCL is told, and whether a build of it can understand that."""

import mmap
from pathlib import Path

from sparkfleet_runtime.node.layout import Layout

RDMA = {
    "NCCL_NET": "IB",  # so that it fails, rather than crawl over TCP
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "0",
    "NCCL_CROSS_NIC": "1",
    "NCCL_IGNORE_CPU_AFFINITY": "1",
    # With these it finds the GID itself. NCCL_IB_GID_INDEX would name one index for all ports.
    "NCCL_IB_ADDR_FAMILY": "AF_INET",
    "NCCL_IB_ROCE_VERSION_NUM": "2",
}
# All that a triangle needs, where each node has a cable to both others. A merged device offers a peer both
# sockets' subnets, and the peer takes the one that it shares.
TRIANGLE = {
    "NCCL_IB_MERGE_NICS": "1",
    "NCCL_IB_SUBNET_AWARE_ROUTING": "1",
}
RING = TRIANGLE | {
    # Opposite nodes have no cable. So only the ring algorithm may run, and only what runs may connect.
    "NCCL_ALGO": "Ring",
    "NCCL_RUNTIME_CONNECT": "1",
    "NCCL_CUMEM_ENABLE": "1",  # without which it connects everything at once
    "NCCL_CUMEM_HOST_ENABLE": "0",
    "NCCL_PAT_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_COLLNET_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_GIN_ENABLE": "0",
    "NCCL_RMA_DISABLE": "1",
}
RING_NEEDS = ("NCCL_RUNTIME_CONNECT", "NCCL_IB_SUBNET_AWARE_ROUTING")
RING_VERSION = "2.30.7"  # the oldest release known to have them
VLLM_NEEDS = ("ncclCommSuspend", "ncclCommResume")
VLLM_VERSION = "2.29.7"


def unknown(layout: Layout, library: str, names: list[str]) -> list[str] | None:
    """The variables and functions that the library does not name. None if there is no such library."""
    try:
        with Path(library).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
            return [name for name in names if code.find(name.encode()) < 0]
    except (OSError, ValueError):
        return None
