"""What sparkfleet_skip_checks may name. tests/site/test_check_names.py holds the list to the code."""

from sparkfleet.site.wording import closest

OWN_PREFIX = "my-"  # of the checks in a lab's own roles
CHECK_NAMES = (
    "access",
    "all-reduce",
    "answers",
    "architecture",
    "arp",
    "backend",
    "cable",
    "disk",
    "drift",
    "driver",
    "engine",
    "firewall",
    "flags",
    "gpu",
    "gpu-busy",
    "hold",
    "kernel",
    "kho",
    "link-speed",
    "management",
    "memory",
    "mtu",
    "nccl",
    "needle",
    "netplan",
    "os",
    "persist",
    "ping",
    "port",
    "rdma",
    "reboot",
    "reboot-loop",
    "rendezvous",
    "sbsa-watchdog",
    "subnet",
    "tcp",
    "tool-call",
    "toolkit",
    "wheelhouse",
    "wiring",
)


def known_check(name: str) -> str:
    if name in CHECK_NAMES or name.startswith(OWN_PREFIX):
        return name
    if meant := closest(name, CHECK_NAMES):
        raise ValueError(f"there is no check {name!r:.60}. Did you mean {meant}?")
    raise ValueError(f"there is no check {name!r:.60}. The checks are {', '.join(CHECK_NAMES)}")
