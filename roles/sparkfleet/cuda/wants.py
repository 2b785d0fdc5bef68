"""What a host lacks, of what the stack asks for."""

from dataclasses import dataclass

from sparkfleet.cuda.boot_flags import KHO, PLATFORM_FLAGS, QUIRKS, Quirk, parse
from sparkfleet.remote.node import Node
from sparkfleet.site.stack import Stack
from sparkfleet_runtime.node.cuda import survey
from sparkfleet_runtime.node.cuda.survey import Host
from sparkfleet_runtime.node.layout import USER
from sparkfleet_runtime.node.maintenance import unit

UBUNTU = "ubuntu 24.04"
# Without the providers, which libibverbs only recommends, NCCL sees no device.
RDMA = ("rdma-core", "ibverbs-providers", "ibverbs-utils")
GRUB = "/etc/default/grub.d/zz-sparkfleet.cfg"
PINS = "/etc/apt/preferences.d/sparkfleet-cuda"
SYSCTLS = "/etc/sysctl.d/90-sparkfleet.conf"
LIMITS = "/etc/security/limits.d/90-sparkfleet.conf"
TUNING = {
    SYSCTLS: "# Background compaction stalls the ranks.\nvm.compaction_proactiveness = 0\n",
    LIMITS: f"# RDMA pins memory.\n{USER} - memlock unlimited\n{USER} - nofile 524288\n",
}
_REPOSITORY = "https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/{}/"
DRIVER_BYTES, TOOLKIT_BYTES = 3 << 30, 8 << 30  # downloaded and unpacked, roughly


def toolkit_name(stack: Stack) -> str:
    return f"cuda-toolkit-{stack.cuda.toolkit.replace('.', '-')}"


def kernel_names(stack: Stack) -> list[str]:
    return ["linux-nvidia-hwe-24.04", f"linux-modules-nvidia-{stack.cuda.driver}-open-nvidia-hwe-24.04"]


def driver_names(stack: Stack) -> list[str]:
    return [*kernel_names(stack), f"nvidia-driver-{stack.cuda.driver}-open"]


def repository(node: Node, stack: Stack) -> str:
    return node.settings.cuda_repository or _REPOSITORY.format(
        "sbsa" if stack.machine == "aarch64" else stack.machine
    )


@dataclass(frozen=True)
class Wants:
    node: Node
    stack: Stack
    host: Host

    @classmethod
    def observe(cls, node: Node, stack: Stack) -> "Wants":
        home, url = str(node.settings.cuda_home), repository(node, stack)
        paths = [GRUB, PINS, *TUNING, str(unit.FILE)]
        return cls(node, stack, node.call(survey.survey, home, list(RDMA), url, stack.cuda.toolkit, paths))

    @property
    def is_being_updated(self) -> bool:
        """The unit of maintain.py removes itself once it has set the holds again."""
        return bool(self.host["files"].get(str(unit.FILE)))

    @property
    def driver_packages(self) -> list[str]:
        """Ubuntu's own: its module is prebuilt and signed, so it loads under Secure Boot."""
        host = self.host
        # A driver that is there is never replaced. Only our own install, if it was cut short, is finished.
        present = host["gpu"]["state"] != "missing" or host["module"] or self.installed_driver
        if host["dgx"] or host["system"] != UBUNTU or (present and not host["files"][PINS]):
            return []
        names = driver_names(self.stack)
        return [] if host["module"] or set(names) <= host["packages"].keys() else names

    @property
    def kernel_packages(self) -> list[str]:
        return kernel_names(self.stack)

    @property
    def installed_driver(self) -> str | None:
        """Its version, which the loaded module's must equal."""
        versions = [
            v for name, v in self.host["packages"].items() if name.startswith("nvidia-kernel-common-")
        ]
        return versions[0].rpartition(":")[2].partition("-")[0] if versions else None

    @property
    def pins(self) -> str:
        patterns = f"*nvidia*-{self.stack.cuda.driver}* nvidia-open* cuda-drivers*"
        reason = "# The driver comes from Ubuntu, whose signed module fits no other build of it."
        return f"{reason}\nPackage: {patterns}\nPin: release l=NVIDIA CUDA\nPin-Priority: -1\n"

    @property
    def toolkit_package(self) -> str | None:
        version = self.stack.cuda.toolkit
        name = toolkit_name(self.stack)
        goes_there = str(self.node.settings.cuda_home) in ("/usr/local/cuda", f"/usr/local/cuda-{version}")
        absent = not self.host["toolkit"] and name not in self.host["packages"]
        return name if absent and goes_there and self.host["system"] == UBUNTU else None

    @property
    def rdma_packages(self) -> list[str]:
        return [name for name in RDMA if name not in self.host["packages"]]

    @property
    def unmet_now(self) -> list[Quirk]:
        """The quirks of the running kernel whose flags it was booted without."""
        host = self.host
        quirks = [quirk for quirk in QUIRKS if quirk.affects(host["kernel"])]
        # With kexec handover on, RDMA cannot register memory. Kernels not known for it show it in CMA.
        if host["cma_miscounted"] and KHO not in quirks:
            quirks.append(KHO)
        return [quirk for quirk in quirks if not quirk.is_set(host["flags"])]

    @property
    def unmet_at_next_boot(self) -> list[Quirk]:
        entry = self.host["next_boot"]
        if not entry:
            return []
        quirks = [quirk for quirk in QUIRKS if quirk.affects(entry["kernel"])]
        return [quirk for quirk in quirks if not quirk.is_set(entry["flags"])]

    def has_written(self, quirk: Quirk) -> bool:
        return quirk.is_set(parse(self.host["files"][GRUB] or ""))

    @property
    def boot_flags(self) -> list[str]:
        """The kernel flags that this deploy has to add to GRUB's configuration."""
        if self.driver_packages and not self.host["files"][GRUB]:
            return list(PLATFORM_FLAGS)
        # A power cut may boot the next kernel at any time, so its flags need no leave to reboot.
        flags = [*self._flags_to_reboot_for, *self._flags_to_write(self.unmet_at_next_boot)]
        return list(dict.fromkeys(flags))

    @property
    def _flags_to_reboot_for(self) -> list[str]:
        return self._flags_to_write(self.unmet_now) if self.node.settings.reboot else []

    def _flags_to_write(self, quirks: list[Quirk]) -> list[str]:
        wanted = [quirk for quirk in quirks if quirk.check not in self.node.settings.skip_checks]
        return [quirk.flag for quirk in wanted if not self.has_written(quirk)]

    @property
    def reboot_for(self) -> str | None:
        loaded, installed = self.host["module"], self.installed_driver
        if self.driver_packages:
            return "the new driver"
        if flags := self._flags_to_reboot_for:
            return " ".join(flags)
        if loaded and installed and loaded != installed and self.host["gpu"]["state"] == "failed":
            return f"the driver {installed}, in place of the loaded {loaded}"
        return self.host["reboot_for"]
