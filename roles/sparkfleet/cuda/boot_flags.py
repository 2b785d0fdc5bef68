"""The kernels that work on a GB10 only with a boot flag."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Quirk:
    check: str
    flag: str
    harm: str  # what the kernel does without the flag
    series: str
    builds: range  # of NVIDIA's, in that series

    def affects(self, kernel: str) -> bool:
        found = re.match(rf"{re.escape(self.series)}-(\d+)-nvidia", kernel)
        return found is not None and int(found[1]) in self.builds

    def is_set(self, flags: Sequence[str]) -> bool:
        """A flag may list several values, and the kernel adds up the lists of one that repeats."""
        name, _, value = self.flag.partition("=")
        for flag in flags:
            other_name, _, values = flag.partition("=")
            if other_name == name and value in values.split(","):
                return True
        return False


KHO = Quirk("kho", "kho=off", "breaks RDMA", "7.0.0", range(1019, 1020))
QUIRKS = (
    KHO,
    # Owners report it of 1024 and 1025. NVIDIA's fix is this flag, and no later build is known to do without.
    Quirk(
        "reboot-loop",
        "initcall_blacklist=power_wrap_init",
        "may reboot in a loop",
        "7.0.0",
        range(1024, 2000),
    ),
)
# What DGX OS boots a GB10 with.
PLATFORM_FLAGS = ("initcall_blacklist=tegra234_cbb_init,power_wrap_init", "pci=pcie_bus_safe", KHO.flag)


def render(flags: Sequence[str]) -> str:
    return f'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX {" ".join(flags)}"\n'


def parse(drop_in: str) -> list[str]:
    """Returns the words of a GRUB drop-in, among which are its flags."""
    return re.findall(r"[^\s\"']+", re.sub(r"#.*", "", drop_in))
