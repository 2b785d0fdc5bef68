from collections.abc import Iterable, Iterator
from functools import partial

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.downloads import AptPackages, CudaRepository
from sparkfleet.cluster.values import Cell
from sparkfleet.cuda import boot_flags, checks
from sparkfleet.cuda.wants import (
    DRIVER_BYTES,
    GRUB,
    LIMITS,
    PINS,
    SYSCTLS,
    TOOLKIT_BYTES,
    TUNING,
    Wants,
    repository,
)
from sparkfleet.release.plan import Change, Cost, Item, Problem, Run, role
from sparkfleet.release.steps import problem_lines
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.cuda import repository as node_repository
from sparkfleet_runtime.node.cuda import setup
from sparkfleet_runtime.node.system import apt

REBOOT_SECONDS = 900
_FROM_APT = Cost(download_bytes=None)


@role("CUDA")
def driver(run: Run) -> Iterator[Item]:
    clusters = [cluster for cluster in run.clusters if cluster.stack.device == "cuda"]
    for cluster, hosts in zip(clusters, each(clusters, _observe), strict=True):
        problems = _problems(hosts)
        changes = [change for wants in hosts for change in _changes(run, wants)]
        pending = [_pending(wants) for wants in hosts if wants.reboot_for and not may_reboot(wants.node)]
        yield from problems
        yield from (_unfinished_update(wants.node) for wants in hosts if wants.is_being_updated)
        yield from changes
        for wants in hosts:
            yield from _downloads(cluster, wants)
        if pending and not changes:
            yield from pending
        elif any(wants.toolkit_package or (wants.reboot_for and _stops(wants)) for wants in hosts):
            summary = (
                "stop, with a reboot pending"
                if not all(map(run.skips, pending))
                else "check driver and toolkit"
            )
            yield Change(cluster.nodes, summary, partial(_prove, run, cluster))
        yield from (_cell(run, cluster, wants, problems + pending) for wants in hosts)


def _observe(cluster: Cluster) -> list[Wants]:
    """Leaves out hosts of another architecture, since preflight has already reported them."""
    skipping = [node for node in cluster.nodes if "architecture" in node.settings.skip_checks]
    nodes = [n for n in cluster.nodes if n.facts["machine"] == cluster.stack.machine or n in skipping]
    return each(nodes, lambda node: Wants.observe(node, cluster.stack))


def _problems(hosts: list[Wants]) -> list[Problem]:
    return [*(problem for wants in hosts for problem in checks.host(wants)), *checks.drift(hosts)]


def _changes(run: Run, wants: Wants) -> Iterator[Change]:
    node = wants.node
    host = wants.host
    if wants.driver_packages and host["files"][PINS] != wants.pins:
        summary = f"keep NVIDIA's repository from supplying the driver, in {PINS}"
        yield Change([node], summary, node.action(setup.write, PINS, wants.pins))
    if wants.toolkit_package and not host["has_repository"]:
        url = repository(node, wants.stack)
        add = node.action(node_repository.add, url, node.settings.cuda_key)
        yield Change([node], f"add the signed repository {url}", add)
    if flags := wants.boot_flags:
        text = "\n".join([*(host["files"][GRUB] or "").splitlines(), boot_flags.render(flags)])
        write_flags = node.action(setup.set_boot_flags, GRUB, text, bool(wants.reboot_for))
        yield Change([node], f"boot with {' '.join(flags)}, in {GRUB}", write_flags)
    if packages := wants.driver_packages:
        install = node.action(setup.install_driver, packages)
        yield Change(
            [node], f"install {', '.join(packages)}", install, disk_bytes=DRIVER_BYTES, cost=_FROM_APT
        )
    loose = set(setup.to_hold(host["packages"])) - set(host["held"])
    if (loose or wants.driver_packages) and "hold" not in node.settings.skip_checks:
        summary = "hold the driver's and the kernel's packages at their versions"
        yield Change([node], summary, node.action(setup.hold))
    if packages := [*filter(None, [wants.toolkit_package]), *wants.rdma_packages]:
        size = TOOLKIT_BYTES if wants.toolkit_package else 0
        install = node.action(apt.install, packages)
        yield Change([node], f"install {', '.join(packages)}", install, disk_bytes=size, cost=_FROM_APT)
    for path, write in ((SYSCTLS, setup.set_sysctls), (LIMITS, setup.write)):
        if host["files"][path] != TUNING[path]:
            yield Change([node], f"write {path}", node.action(write, path, TUNING[path]))
    if wants.reboot_for and may_reboot(node):
        reboot = partial(_reboot, run, wants)
        yield Change([node], f"reboot, for {wants.reboot_for}", reboot, cost=Cost(reboot=True))


def _downloads(cluster: Cluster, wants: Wants) -> Iterator[AptPackages | CudaRepository]:
    packages = [*wants.driver_packages, *wants.rdma_packages]
    if wants.toolkit_package and wants.host["has_repository"]:
        packages.append(wants.toolkit_package)
    elif wants.toolkit_package:
        yield CudaRepository(cluster, wants.node, repository(wants.node, wants.stack))
    if packages:
        yield AptPackages(cluster, wants.node, packages)


def may_reboot(node: Node) -> bool:
    return node.settings.reboot and not is_controller(node)


def is_controller(node: Node) -> bool:
    return (files.read("/proc/sys/kernel/random/boot_id") or "").strip() == node.facts["boot_id"]


def _stops(wants: Wants) -> bool:
    return may_reboot(wants.node) or "reboot" not in wants.node.settings.skip_checks


def _pending(wants: Wants) -> Problem:
    remedy = "Reboot and deploy again, or set sparkfleet_reboot: true."
    if is_controller(wants.node):
        remedy = "This deploy runs on that host, so reboot it yourself and deploy again."
    return Problem(wants.node, "reboot", f"reboot pending, for {wants.reboot_for}. {remedy}")


def _unfinished_update(node: Node) -> Problem:
    return Problem(node, None, "an update has not ended yet. Run deploys/maintain.py, which sees it through.")


def _reboot(run: Run, planned: Wants) -> None:
    node = planned.node
    # A host that does not come back needs a keyboard and a screen, so GRUB's menu is read once more.
    raise_unless_skipped(run, checks.next_boot(Wants.observe(node, planned.stack)))
    node.say("Rebooting")
    node.call(setup.reboot)
    node.reconnect(REBOOT_SECONDS)


def _prove(run: Run, cluster: Cluster) -> None:
    hosts = _observe(cluster)
    problems = [*(_pending(wants) for wants in hosts if wants.reboot_for), *_problems(hosts)]
    raise_unless_skipped(run, problems)


def raise_unless_skipped(run: Run, problems: Iterable[Problem]) -> None:
    if lines := problem_lines(problem for problem in problems if not run.skips(problem)):
        raise SparkfleetError("\n".join(lines))


def _cell(run: Run, cluster: Cluster, wants: Wants, problems: list[Problem]) -> Cell:
    ok = all(run.skips(problem) for problem in problems if problem.node is wants.node)
    return Cell(cluster, wants.node, "driver", wants.host["gpu"]["driver"] or "none", ok)
