"""The ways to cable a cluster, and how many hosts each is for."""

from sparkfleet.cluster.cluster import Cluster

LARGEST_RING = 4

_SIZES = {"none": (1,), "pair": (2,), "triangle": (3,), "ring": (3, 4)}
_SWITCH = "one switch, with their ports in one bridge and VLAN"


def name(cluster: Cluster, ring: bool) -> str:
    size = len(cluster.members)
    if ring:
        return "triangle" if size == 3 else "ring"
    # Two hosts cannot tell a switch from a cable, and need not.
    if size == 2 and cluster.settings.fabric != "switch":
        return "pair"
    return "switch"


def is_set_to_ring(cluster: Cluster) -> bool | None:
    """None if the inventory leaves it open."""
    setting = cluster.settings.fabric
    if setting == "auto":
        return None
    return setting in ("triangle", "ring")


def wrong_setting(cluster: Cluster) -> str | None:
    """What to say if `sparkfleet_fabric` names a cabling for another number of hosts."""
    setting = cluster.settings.fabric
    size = len(cluster.members)
    if setting not in _SIZES or size in _SIZES[setting]:
        return None
    suited = " or ".join(map(str, _SIZES[setting]))
    choices = [shape for shape, sizes in _SIZES.items() if size in sizes][:1]
    choices.append("switch")
    return (
        f"{cluster.name} has {size} hosts, and sparkfleet_fabric is {setting}, which is for {suited}. "
        f"Set it to {' or '.join(choices)}, as they are cabled, or to auto."
    )


def ring_too_large(cluster: Cluster) -> str | None:
    size = len(cluster.members)
    if size <= LARGEST_RING:
        return None
    return (
        f"{cluster.name}'s {size} hosts are cabled to each other, and a ring holds at most {LARGEST_RING}. "
        f"Cable them to {_SWITCH}."
    )


def how_to_cable(cluster: Cluster, ring: bool) -> str:
    shape = name(cluster, ring)
    if shape == "pair":
        return f"Cable the two hosts to each other, or to {_SWITCH}."
    if shape == "triangle":
        return "Cable each of the three hosts to both others."
    if shape == "ring":
        return "Cable each rank to the next, and the last to rank 0."
    return f"Cable all hosts to {_SWITCH}."
