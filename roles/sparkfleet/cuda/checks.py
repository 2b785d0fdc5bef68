"""What is wrong with a host's GPU, driver, kernel or toolkit, and no deploy will mend."""

import re
from collections.abc import Iterator, Sequence

from sparkfleet.cuda.wants import GRUB, UBUNTU, Wants
from sparkfleet.release.plan import Problem
from sparkfleet_runtime.node.cuda import setup
from sparkfleet_runtime.node.system import gpu
from sparkfleet_runtime.wording import grouped

_OLDEST_KERNEL = (6, 11)
_LEVEL = "Run deploys/maintain.py, which updates all to one level."
_UNHOLD = "First release the held packages: `sudo apt-mark unhold $(apt-mark showhold | grep nvidia)`."


def host(wants: Wants) -> Iterator[Problem]:
    found = [*_system(wants), *_toolkit(wants)]
    # What a reboot may cure is judged after it.
    if wants.host["gpu"]["state"] == "ok" or not wants.reboot_for:
        found += _driver(wants)
    if not wants.reboot_for:
        found += _kernel(wants)
    for check, message in found:
        yield Problem(wants.node, check, message)
    # The driver's packages bring another kernel, which is judged just before the reboot.
    if not wants.driver_packages:
        yield from next_boot(wants)


def next_boot(wants: Wants) -> Iterator[Problem]:
    """Reports what would go wrong with the kernel that GRUB boots next."""
    entry = wants.host["next_boot"]
    if not entry:
        return
    kernel = entry["kernel"]
    if wants.reboot_for and entry["is_default"] and not suits_gb10(kernel):
        found = f"a reboot would start the kernel {kernel}, and a GB10 needs NVIDIA's, from 6.11 on"
        remedy = f"Have GRUB boot that of {wants.kernel_packages[0]}: set GRUB_DEFAULT, or remove the other."
        yield Problem(wants.node, "kernel", f"{found}. {remedy}")
    for quirk in wants.unmet_at_next_boot:
        is_reported = quirk in wants.unmet_now and not wants.reboot_for
        if wants.has_written(quirk) and not is_reported:
            found = f"the installed kernel {kernel} {quirk.harm} unless booted with {quirk.flag}"
            remedy = f"{GRUB} sets it, yet GRUB's menu lacks it. Run update-grub, and check its output."
            yield Problem(wants.node, quirk.check, f"{found}. {remedy}")


def drift(cluster: Sequence[Wants], remedy: str = _LEVEL) -> Iterator[Problem]:
    """Reports versions that differ among the nodes which this deploy leaves as they are."""
    settled = [wants for wants in cluster if wants.host["gpu"]["state"] == "ok" and not wants.reboot_for]
    names = [wants.node.name for wants in settled]
    for what, versions in (
        ("kernels", [wants.host["kernel"] for wants in settled]),
        ("drivers", [wants.host["gpu"]["driver"] for wants in settled]),
    ):
        holders = grouped(zip(names, versions, strict=True))
        if len(holders) > 1:
            listed = "; ".join(f"{version} on {', '.join(hosts)}" for version, hosts in holders.items())
            yield Problem(None, "drift", f"the {what} differ: {listed}. {remedy}")


def _past_holds(remedy: str, wants: Wants) -> str:
    """apt leaves a held package as it is, so the remedy alone would change nothing."""
    return f"{remedy} {_UNHOLD}" if setup.to_hold(wants.host["held"]) else remedy


def _system(wants: Wants) -> Iterator[tuple[str, str]]:
    host = wants.host
    if host["system"] != UBUNTU:
        remedy = (
            "Install DGX OS 7 or Ubuntu 24.04, or install driver and toolkit by hand and skip this check."
        )
        yield "os", f"runs {host['system']}. {remedy}"
    if not host["on_bus"] and host["gpu"]["state"] != "ok":
        yield "gpu", f"has no NVIDIA GPU, which the stack {wants.stack.name} needs. Check the inventory."


def _driver(wants: Wants) -> Iterator[tuple[str, str]]:
    host, cuda = wants.host, wants.stack.cuda
    seen, package = host["gpu"], f"nvidia-driver-{cuda.driver}-open"
    if seen["state"] == "ok":
        if seen["capability"] != cuda.arch.rstrip("af"):
            found = f"has an {seen['name']} of compute capability {seen['capability']}"
            yield "gpu", f"{found}, and the stack builds for {cuda.arch}. Check sparkfleet_stack."
        if seen["driver"].partition(".")[0] != cuda.driver:
            found = f"has the driver {seen['driver']}, and the stack is for {cuda.driver}"
            remedy = f"Install {package} yourself, or change the stack's [cuda] driver."
            yield "driver", f"{found}. {_past_holds(remedy, wants)}"
    elif host["module"] and not host["open_module"]:
        remedy = _past_holds(f"Install {package}.", wants)
        yield "driver", f"has the proprietary kernel module, which cannot start a GB10. {remedy}"
    elif seen["state"] == "hung":
        yield "driver", f"nvidia-smi gave no answer in {gpu.SECONDS} s. Switch the host off and on."
    elif seen["state"] == "failed":
        remedy = f"Reboot; if it stays so, see `dmesg` and whether kernel {host['kernel']} has the module."
        yield "driver", f"nvidia-smi says: {seen['error']}. {remedy}"
    elif host["on_bus"]:
        remedy = "Restore it with DGX OS's own update." if host["dgx"] else f"Install {package}."
        yield "driver", f"has no nvidia-smi. {remedy}"


def suits_gb10(kernel: str) -> bool:
    series = tuple(map(int, re.findall(r"\d+", kernel)[:2]))
    return "-nvidia" in kernel and series >= _OLDEST_KERNEL


def _kernel(wants: Wants) -> Iterator[tuple[str, str]]:
    kernel = wants.host["kernel"]
    if not suits_gb10(kernel):
        found = f"runs the kernel {kernel}, and a GB10 needs NVIDIA's, from 6.11 on"
        remedy = f"Install {' and '.join(wants.kernel_packages)}, and boot that kernel."
        yield "kernel", f"{found}. {_past_holds(remedy, wants)}"
    for quirk in wants.unmet_now:
        by_hand = f"Add {quirk.flag} to GRUB_CMDLINE_LINUX in /etc/default/grub.d, run update-grub and reboot"
        remedy = f"{by_hand}, or set sparkfleet_reboot: true to have that done."
        if wants.has_written(quirk):
            remedy = f"{GRUB} sets it, yet this boot lacks it. Run update-grub, check its output, and reboot."
        yield quirk.check, f"the kernel {kernel} {quirk.harm} unless booted with {quirk.flag}. {remedy}"


def _toolkit(wants: Wants) -> Iterator[tuple[str, str]]:
    found, wanted, home = wants.host["toolkit"], wants.stack.cuda.toolkit, wants.node.settings.cuda_home
    if found != wanted and not wants.toolkit_package:
        has = f"{home} is CUDA {found}" if found else f"{home}/bin/nvcc is missing"
        usual = f"/usr/local/cuda-{wanted}"
        remedy = f"Set sparkfleet_cuda_home: {usual}, where a deploy installs it if need be."
        if str(home) == usual:
            remedy = f"Reinstall cuda-toolkit-{wanted.replace('.', '-')}."
        yield "toolkit", f"{has}, and the stack is for CUDA {wanted}. {remedy}"
