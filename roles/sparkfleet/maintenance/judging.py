"""Which updates a cluster takes, and what stops it from taking any."""

from collections.abc import Iterator, Sequence

from sparkfleet.cuda import checks
from sparkfleet.cuda.boot_flags import QUIRKS
from sparkfleet.cuda.role import is_controller, may_reboot
from sparkfleet.cuda.wants import RDMA, Wants, driver_names, toolkit_name
from sparkfleet.maintenance.host import Host, kernel_of, missing_module
from sparkfleet.maintenance.wording import together
from sparkfleet.release.plan import Problem
from sparkfleet.system.role import PACKAGES
from sparkfleet_runtime.node.system import apt
from sparkfleet_runtime.wording import amount, grouped, some

# Without these a host is out of a deploy's reach.
_LIFELINES = ("openssh-server", "sudo", "python3", "netplan.io", "network-manager")


def objection_to_driver(hosts: Sequence[Host]) -> str | None:
    """Why kernel and driver must stay as they are. A module fits one of each, and all hosts move together."""
    for host in hosts:
        if held := host.offer["owners_holds"]:
            return f"you hold {some(held, 3)} on {host.node}"
    moving = [host for host in hosts if host.forecast["updates"] != host.offer["without_driver"]["updates"]]
    if not moving:
        return None
    for host in moving:
        if objection := _bad_kernel(host) or _bad_driver(host) or _lacking_module(host):
            return objection
    levels = grouped(
        (host.node.name, f"{host.afterwards.host['kernel']} with {host.driver}") for host in hosts
    )
    if len(levels) > 1 and hosts[0].needs_gpu and "drift" not in hosts[0].node.settings.skip_checks:
        listed = "; ".join(f"{level} on {', '.join(names)}" for level, names in levels.items())
        return f"the hosts would differ: {listed}. Compare their apt sources and holds"
    return None


def _bad_kernel(host: Host) -> str | None:
    for kernel in host.new_kernels:
        for quirk in QUIRKS:
            is_cured = quirk.is_set(host.next_boot["flags"])
            if quirk.affects(kernel) and not is_cured and quirk.check not in host.node.settings.skip_checks:
                found = (
                    f"the kernel {kernel} is refused, since it {quirk.harm} unless booted with {quirk.flag}"
                )
                return f"{found}. It is taken once GRUB's menu has that flag on every host"
    return None


def _bad_driver(host: Host) -> str | None:
    stack = host.now.stack
    for name in _removed(host):
        if name in driver_names(stack):
            return f"apt would remove {name} on {host.node}"
    present = (host.now.installed_driver or "").partition(".")[0]
    if host.driver and host.driver.partition(".")[0] not in (stack.cuda.driver, present):
        return f"the driver {host.driver} is refused, since the stack is for {stack.cuda.driver}"
    return None


def _lacking_module(host: Host) -> str | None:
    """A host without the package of prebuilt modules builds its own."""
    _, modules = host.now.kernel_packages
    version = host.installed.host["packages"].get(modules)
    kernel = host.next_boot["kernel"]
    if version and host.needs_reboot_for and kernel_of(version) != kernel:
        return f"{host.node} would boot the kernel {kernel}, and {modules} {version} has no module for it"
    return None


def _removed(host: Host) -> list[str]:
    return [update["name"] for update in host.updates if not update["new"]]


def problems(hosts: Sequence[Host], resumes: bool) -> Iterator[Problem]:
    """All that would show only once the cluster has stopped."""
    for host in hosts:
        yield from _removals(host)
        yield from _room(host)
        if host.needs_reboot_for and not may_reboot(host.node):
            yield _forbidden_reboot(host, resumes)
        if host.needs_reboot_for or host.reboots:
            yield from _boot_without_driver(host.installed, host.next_boot["kernel"])
    yield from _faults([host.afterwards for host in hosts])


def next_boot(wants: Wants) -> Iterator[Problem]:
    entry = wants.host["next_boot"]
    if not entry or not entry["is_default"]:
        return
    found = f"was not rebooted, since GRUB would start the kernel {entry['kernel']}"
    if wants.stack.device == "cuda" and not checks.suits_gb10(entry["kernel"]):
        yield Problem(wants.node, "kernel", f"{found}, and a GB10 needs NVIDIA's. Remove that kernel.")
    for quirk in wants.unmet_at_next_boot:
        remedy = "deploys/provision.py adds that flag."
        yield Problem(wants.node, quirk.check, f"{found}, which {quirk.harm} without {quirk.flag}. {remedy}")
    yield from _boot_without_driver(wants, entry["kernel"])


def _boot_without_driver(wants: Wants, kernel: str) -> Iterator[Problem]:
    # A kernel that is not NVIDIA's is reported as such.
    if wants.stack.device != "cuda" or not checks.suits_gb10(kernel):
        return
    if package := missing_module(wants, kernel):
        found = f"a reboot would start the kernel {kernel}, which has no module for the GPU"
        yield Problem(wants.node, "driver", f"{found}. Install {package}, or remove that kernel.")


def after_reboot(planned: Host, wants: Wants) -> Iterator[Problem]:
    kernel, expected = wants.host["kernel"], planned.afterwards.host["kernel"]
    if planned.needs_gpu and kernel != expected:
        found = f"came back with the kernel {kernel}, and not with {expected}"
        yield Problem(wants.node, "kernel", f"{found}. Check GRUB's default, and the host's console.")
    yield from as_they_run([wants])


def as_they_run(hosts: Sequence[Wants]) -> Iterator[Problem]:
    """The role CUDA leaves a host's driver unjudged while a reboot is pending."""
    for wants in hosts:
        if wants.stack.device == "cuda" and wants.host["gpu"]["state"] != "ok" and wants.reboot_for:
            yield Problem(
                wants.node, "driver", f"has no working driver until it reboots, for {wants.reboot_for}."
            )
    yield from _faults(hosts)


def _faults(hosts: Sequence[Wants]) -> Iterator[Problem]:
    """What a deploy would hold against these hosts' GPUs, drivers and kernels."""
    hosts = [wants for wants in hosts if wants.stack.device == "cuda"]
    of_flags = [quirk.check for quirk in QUIRKS]
    for wants in hosts:
        if wants.driver_packages:
            yield Problem(wants.node, "driver", "has no driver yet. Run deploys/provision.py first.")
            continue
        for quirk in wants.unmet_now:
            found = f"the kernel {wants.host['kernel']} {quirk.harm} unless booted with {quirk.flag}"
            yield Problem(wants.node, quirk.check, f"{found}. Run deploys/provision.py first, to add that.")
        yield from (problem for problem in checks.host(wants) if problem.check not in of_flags)
    yield from checks.drift(hosts, "No update that they can all take mends that.")


def _removals(host: Host) -> Iterator[Problem]:
    stack = host.now.stack
    needed = {*_LIFELINES, *PACKAGES, *RDMA, *driver_names(stack), toolkit_name(stack)}
    needed.update(package.partition("=")[0] for package in stack.packages)
    if lost := ", ".join(name for name in _removed(host) if name in needed):
        remedy = "Hold the package that conflicts with it, as `apt-get -s dist-upgrade` shows."
        yield Problem(host.node, None, f"the update would remove {lost}, which is needed. {remedy}")


def _room(host: Host) -> Iterator[Problem]:
    needed = host.forecast["download_bytes"] + host.forecast["disk_bytes"]
    if needed > (free := host.offer["free_bytes"]):
        found = f"the update needs {amount(needed)} on the system's disk, which has {amount(free)} free"
        yield Problem(host.node, "disk", f"{found}. Make room.")


def _forbidden_reboot(host: Host, resumes: bool) -> Problem:
    """Skipping the check is for a stopped cluster, since no rank starts on a half-replaced driver."""
    remedy = "Add --data sparkfleet_reboot=true"
    if is_controller(host.node):
        remedy = (
            "This deploy runs on that host. Run it elsewhere, or run deploys/stop.py, add reboot to "
            "sparkfleet_skip_checks, and reboot the host yourself afterwards"
        )
    omissions = []
    if host.needs_reboot_for != host.without_driver().needs_reboot_for:
        omissions.append("--data sparkfleet_maintain_driver=false")
    if any(device["needs_reboot"] for device in host.devices):
        omissions.append("--data sparkfleet_maintain_firmware=false")
    if omissions:
        remedy += f". To take only the other updates, add {' '.join(omissions)}"
    found = f"needs a reboot for {together(host.needs_reboot_for)}"
    return Problem(host.node, None if resumes else "reboot", f"{found}. {remedy}.")


def blind_spots(host: Host) -> Iterator[str]:
    """Where the host may have updates that it could not be told of."""
    if said := host.offer["unread_sources"]:
        yield f"apt could not read all of its sources. {apt.OFFLINE_REMEDY}{said}"
    if said := host.firmware_offer["trouble"]:
        remedy = "Mend that, or set sparkfleet_maintain_firmware: false."
        yield f"fwupd could not look for firmware. {remedy}{said}"
