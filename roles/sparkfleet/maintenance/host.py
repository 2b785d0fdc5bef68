"""What is on offer for one host, and what that host will be like with the part of it that is taken."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from sparkfleet.cuda.role import may_reboot
from sparkfleet.cuda.wants import Wants
from sparkfleet.remote.node import Node
from sparkfleet.site.stack import Stack
from sparkfleet_runtime.node.cuda import setup
from sparkfleet_runtime.node.cuda.grub import Entry
from sparkfleet_runtime.node.maintenance import firmware, packages, unit
from sparkfleet_runtime.node.maintenance.firmware import Device
from sparkfleet_runtime.node.maintenance.packages import Forecast, Update
from sparkfleet_runtime.node.system.gpu import Gpu

_OF_THE_DRIVER = r"linux-.*nvidia.*|.*nvidia.*-\d{3}(-.*)?"
# GRUB boots the highest version, whoever built it.
_OTHER_KERNELS = r"linux-image-(unsigned-)?\d(?!.*nvidia).*"
_IMAGE = re.compile(r"linux-image-(?:unsigned-)?(\d.*)")
_KERNEL_META = re.compile(r"linux-(image-)?nvidia(-hwe-[\d.]+)?")


def kernel_of(version: str) -> str | None:
    """The kernel that a version of one of NVIDIA's metapackages leads to."""
    found = re.match(r"(\d+\.\d+\.\d+)[-.](\d+)", version)
    return f"{found[1]}-{found[2]}-nvidia" if found else None


def missing_module(wants: Wants, kernel: str) -> str | None:
    """The package without which another kernel has no driver. A host without prebuilt ones builds its own."""
    _, modules = wants.kernel_packages
    installed = wants.host["packages"]
    if kernel == wants.host["kernel"] or modules not in installed or kernel_of(installed[modules]) == kernel:
        return None
    package = f"linux-modules-nvidia-{wants.stack.cuda.driver}-open-{kernel}"
    return None if package in installed else package


@dataclass(frozen=True)
class Host:
    now: Wants
    offer: packages.Offer
    firmware_offer: firmware.Offer
    takes_driver: bool = True

    @classmethod
    def observe(cls, node: Node, stack: Stack) -> "Host":
        node.call(unit.wait)
        offer = node.call(packages.survey, _unwanted(stack), _OF_THE_DRIVER, node.settings.maintain_driver)
        firmware_offer = firmware.Offer(devices=[], trouble="")
        if node.settings.maintain_firmware:
            firmware_offer = node.call(firmware.survey, True)
        return cls(Wants.observe(node, stack), offer, firmware_offer)

    def without_driver(self) -> "Host":
        return replace(self, takes_driver=False)

    @property
    def node(self) -> Node:
        return self.now.node

    @property
    def needs_gpu(self) -> bool:
        return self.now.stack.device == "cuda"

    @property
    def forecast(self) -> Forecast:
        return self.offer["whole"] if self.takes_driver else self.offer["without_driver"]

    @property
    def updates(self) -> list[Update]:
        return self.forecast["updates"]

    @property
    def _outstanding(self) -> list[Update]:
        """With what an interrupted update has unpacked, which apt no longer offers."""
        offered = {update["name"] for update in self.updates}
        unpacked = []
        for name, version in self.offer["unfinished"].items():
            if name not in offered:
                unpacked.append(Update(name=name, old=None, new=version))
        return [*self.updates, *unpacked]

    @property
    def devices(self) -> list[Device]:
        """Nothing could switch a host on again that an update has switched off."""
        return [device for device in self.firmware_offer["devices"] if not device["needs_shutdown"]]

    @property
    def installs(self) -> bool:
        return bool(self.updates or self.devices or self.offer["unfinished"] or self.now.is_being_updated)

    @property
    def holds_driver(self) -> bool:
        """Whether an update ends with holds on the driver's and the kernel's packages."""
        return self.needs_gpu and "hold" not in self.node.settings.skip_checks

    @property
    def has_work(self) -> bool:
        return self.installs or self.reboots

    @cached_property
    def installed(self) -> Wants:
        """The host once its packages are updated, and before any reboot."""
        host = self.now.host.copy()
        host["packages"] = dict(host["packages"])
        for update in self._outstanding:
            if update["new"]:
                host["packages"][update["name"]] = update["new"]
            else:
                host["packages"].pop(update["name"], None)
        return replace(self.now, host=host)

    @property
    def new_kernels(self) -> list[str]:
        found = set()
        for update in self._outstanding:
            image = _IMAGE.fullmatch(update["name"])
            if image and update["new"] and not update["old"]:
                found.add(image[1])
            elif _KERNEL_META.fullmatch(update["name"]) and (kernel := kernel_of(update["new"] or "")):
                found.add(kernel)
        return sorted(found - {self.now.host["kernel"]}, key=_numbers)

    @property
    def next_boot(self) -> Entry:
        """If the owner has chosen GRUB's default, that is taken for the kernel that runs."""
        host = self.now.host
        entry = host["next_boot"] or Entry(kernel=host["kernel"], flags=host["flags"], is_default=True)
        if not entry["is_default"]:
            return Entry(kernel=host["kernel"], flags=entry["flags"], is_default=False)
        kernel = max(entry["kernel"], *self.new_kernels, "", key=_numbers)
        return Entry(kernel=kernel, flags=entry["flags"], is_default=True)

    @property
    def driver(self) -> str | None:
        """The version that will be installed. A host may have the packages of two branches."""
        prefix = "nvidia-kernel-common-"
        updates = [update for update in self._outstanding if update["name"].startswith(prefix)]
        arriving = [update["new"].rpartition(":")[2].partition("-")[0] for update in updates if update["new"]]
        return max(arriving, key=_numbers, default=self.installed.installed_driver)

    @property
    def needs_reboot_for(self) -> list[str]:
        """What would leave the host unable to serve, or unlike the plan, without a reboot."""
        host = self.now.host
        reasons = []
        if self.needs_gpu and self._changes_kernel:
            reasons.append(f"the kernel {self.next_boot['kernel']}")
        is_replaced = self.driver != self.now.installed_driver or self._mends_driver
        if self.driver and (is_replaced or host["module"] not in (None, self.driver)):
            reasons.append(f"the driver {self.driver}")
        if any(device["needs_reboot"] for device in self.devices):
            reasons.append("the new firmware")
        if host["reboot_for"]:
            reasons.append(host["reboot_for"])
        return list(dict.fromkeys(reasons))

    @property
    def is_asked_to_reboot(self) -> bool:
        """By a package such as the C library, without which the host works all the same."""
        gets_kernel = bool(self.new_kernels) and not self.needs_gpu
        return bool(self.offer["has_asked_for_reboot"] or self.forecast["ask_for_reboot"] or gets_kernel)

    @property
    def reboots(self) -> bool:
        return may_reboot(self.node) and bool(self.needs_reboot_for or self.is_asked_to_reboot)

    @cached_property
    def afterwards(self) -> Wants:
        """The host after its next reboot if it needs or gets one, for the checks that a deploy makes."""
        if not (self.needs_reboot_for or self.reboots):
            return self.installed
        host = self.installed.host.copy()
        entry = self.next_boot
        if entry["kernel"] != host["kernel"]:
            host["cma_miscounted"] = False
        host["kernel"] = entry["kernel"]
        host["flags"] = entry["flags"]
        host["next_boot"] = None
        host["reboot_for"] = None
        if self.driver:
            host["module"] = self.driver
            capability = host["gpu"]["capability"] or self.now.stack.cuda.arch.rstrip("af")
            name = host["gpu"]["name"]
            host["gpu"] = Gpu(state="ok", error="", name=name, capability=capability, driver=self.driver)
        return replace(self.now, host=host)

    @property
    def _mends_driver(self) -> bool:
        """An interrupted update may have left the driver's packages at two versions."""
        names = [update["name"] for update in self._outstanding]
        return self.now.host["gpu"]["state"] != "ok" and bool(setup.to_hold(names))

    @property
    def _changes_kernel(self) -> bool:
        """A kernel that was installed before counts too, since an interrupted run leaves it so."""
        kernel = self.next_boot["kernel"]
        if kernel == self.now.host["kernel"]:
            return False
        has_fault = self.now.unmet_at_next_boot or missing_module(self.installed, kernel)
        is_sound = "-nvidia" in kernel and not has_fault
        return kernel in self.new_kernels or (is_sound and self.node.settings.maintain_driver)


def _unwanted(stack: Stack) -> str:
    """Another version of the toolkit would take over /usr/local/cuda."""
    if stack.device != "cuda":
        return ""
    own = stack.cuda.toolkit.replace(".", "-")
    return rf"{_OTHER_KERNELS}|cuda-[a-z-]+-(?!{own}\b)\d+-\d+(-.*)?"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
