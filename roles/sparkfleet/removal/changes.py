"""What is deleted from one host, or set back."""

from collections.abc import Iterator

from sparkfleet.release.plan import Change
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.removal import accounts, boot_fixes, configuration, ports, roots, services
from sparkfleet_runtime.node.removal.survey import RemovalSurvey
from sparkfleet_runtime.node.system import before
from sparkfleet_runtime.wording import amount, grouped

TO_RECORDS = f"delete the record of what sparkfleet changed, in {before.FOLDER}"
_NEEDS = {
    "watchdog": "without it the firmware resets this host every 20 minutes",
    "flags": "the kernel that stays may not boot without {flags}",
    "pin": "without it NVIDIA's repository may replace the driver with one that has no module here",
}


def has_any(node: Node, found: RemovalSurvey) -> bool:
    return bool(found["records"] or ports.has_work(found["ports"]) or any(to_host(node, found)))


def to_host(node: Node, found: RemovalSurvey) -> Iterator[Change]:
    """The accounts come after the roots, in which our files are known by their owner."""
    yield from _to_services(node, found["services"])
    yield from _to_configuration(node, found["configuration"])
    for fix in found["boot_fixes"]:
        yield _to_boot_fix(node, fix)
    for root in found["roots"]:
        yield from _to_root(node, root)
    if names := found["accounts"]:
        yield Change([node], f"delete the user and group {' and '.join(names)}", node.action(accounts.delete))


def to_ports(found: ports.PortsSurvey) -> str:
    parts = []
    if found["files"]:
        parts.append(f"delete {', '.join(found['files'])}")
    parts += [f"put {name} back" for name in found["returning"].values()]
    if taken := _listed(found["leaving"]):
        parts.append(f"take {taken} away")
    if given := _listed(found["by_hand"]):
        parts.append(f"set {given} again, with `ip`")
    return "; ".join(parts) or f"set {', '.join(found['leaving'])} back"


def _listed(addresses: dict[str, list[str]]) -> str:
    return ", ".join(f"{name} {address}" for name, own in addresses.items() for address in own)


def _to_services(node: Node, found: services.ServicesSurvey) -> Iterator[Change]:
    parts = list(found["units"])
    if found["has_firewall"]:
        parts.append("the nftables table inet sparkfleet")
    if parts:
        yield Change([node], f"delete {', '.join(parts)}", node.action(services.delete))


def _to_configuration(node: Node, found: configuration.ConfigurationSurvey) -> Iterator[Change]:
    if holds := found["holds"]:
        summary = f"release sparkfleet's holds on {', '.join(holds)}"
        yield Change([node], summary, node.action(configuration.release_holds, holds))
    if found["sysctls"]:
        # All ports mostly have the same values, which are then named once.
        alike = grouped((sysctl, _step_back(sysctl)) for sysctl in found["sysctls"])
        yield Change([node], f"set {', '.join(alike)}", node.action(configuration.restore_sysctls))
    if files := found["files"]:
        yield Change([node], f"delete {', '.join(files)}", node.action(configuration.delete_files))


def _step_back(sysctl: configuration.Sysctl) -> str:
    name = sysctl["path"].rpartition("/")[2]
    old = sysctl["old"] if sysctl["is_known"] else f"the default {sysctl['old']}"
    return f"{name} from {sysctl['now']} back to {old}"


def _to_boot_fix(node: Node, fix: boot_fixes.Fix) -> Change:
    need = _NEEDS[fix["kind"]].format(flags=" ".join(fix["flags"]))
    if not fix["heir"]:
        summary = f"delete {fix['path']}"
    elif node.settings.remove_boot_fixes:
        summary = f"delete {fix['path']}, although {need}"
        fix = fix.copy()
        fix["heir"] = None
    else:
        summary = f"hand {fix['path']} over to you as {fix['heir']}, since {need}"
    return Change([node], summary, node.action(boot_fixes.settle, fix))


def _to_root(node: Node, root: roots.RootSurvey) -> Iterator[Change]:
    with_models = node.settings.remove_models and bool(root["models"])
    parts = []
    if root["has_software"]:
        parts.append("the releases, builds, caches, logs, secrets and state")
    if with_models:
        parts.append(f"{amount(root['model_bytes'])} of models")
    if parts:
        summary = f"delete {', and '.join(parts)} in {root['path']}"
        yield Change([node], summary, node.action(roots.clear, root["path"], with_models))
