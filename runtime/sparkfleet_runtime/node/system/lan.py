"""Which of this node's addresses is on its local network, however the controller has come in."""

from collections.abc import Sequence

from sparkfleet_runtime.node.fabric.addresses import Interface, bare

# Tailscale, WireGuard, OpenVPN and ZeroTier.
_TUNNELS = ("tailscale", "wg", "tun", "tap", "zt")
_CONTAINER_BRIDGES = ("docker", "br-", "virbr", "lxdbr", "podman", "cni")


def is_tunnel(interface: Interface) -> bool:
    return interface["name"].startswith(_TUNNELS)


def address(
    entry: str | None, interfaces: Sequence[Interface], default_routes: Sequence[str], fabric: Sequence[str]
) -> str | None:
    """An IPv4 address. `entry` is the one that SSH came to. The last two are names of interfaces."""
    candidates = [interface for interface in interfaces if _may_be_lan(interface)]
    for interface in candidates:
        own = [bare(found) for found in interface["addresses"]]
        if entry in own:
            return entry
        if entry in interface["addresses6"]:
            return own[0]

    by_name = {interface["name"]: interface for interface in candidates}
    # A switch's DHCP server may have given the fabric a default route too.
    for name in sorted(default_routes, key=lambda name: name in fabric):
        if name in by_name:
            return bare(by_name[name]["addresses"][0])

    others = [
        interface
        for name, interface in by_name.items()
        if name not in fabric and not name.startswith(_CONTAINER_BRIDGES)
    ]
    if others:
        # Jumbo frames are the sign of a link between the nodes alone.
        plainest = min(others, key=lambda interface: (interface["mtu"], interface["wireless"]))
        return bare(plainest["addresses"][0])

    # A tunnel is better than no network at all.
    for interface in filter(is_tunnel, interfaces):
        if interface["addresses"]:
            return bare(interface["addresses"][0])
    return None


def _may_be_lan(interface: Interface) -> bool:
    if interface["name"] == "lo" or is_tunnel(interface):
        return False
    # Only a point-to-point link, such as a tunnel under another name, has no hardware address.
    return interface["carrier"] and bool(interface["addresses"]) and bool(interface["mac"])
