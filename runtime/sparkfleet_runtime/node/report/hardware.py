"""The machine as the checks see it, in enough detail to simulate it."""

import os
import re
import shutil
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.cuda import grub, setup
from sparkfleet_runtime.node.cuda.survey import PCI, assignments
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import MISSING, TIMED_OUT, run
from sparkfleet_runtime.node.system import apt, facts, gpu, sbsa

# Each of these is a list of what may be shown, since the same places hold serial numbers.
_OS_KEYS = ("NAME", "ID", "VERSION_ID", "PRETTY_NAME")
_DGX_KEYS = ("DGX_NAME", "DGX_SWBUILD_VERSION", "DGX_OTA_VERSION")
_DMI_FILES = ("sys_vendor", "product_name", "board_name", "bios_version", "bios_date")
_PCI_FILES = ("vendor", "device", "class", "current_link_speed", "current_link_width")
_WATCHDOG_FILES = ("identity", "state", "timeout", "bootstatus")
_MEMORY_KEYS = ("MemTotal", "MemFree", "MemAvailable", "Cached", "SwapTotal", "CmaTotal", "CmaFree")
_QUERIES = (
    "--query-gpu=name,compute_cap,driver_version",
    "--query-compute-apps=pid,used_memory,process_name",
    "--query-gpu=vbios_version,pstate,temperature.gpu,power.draw,clocks.sm,clocks.max.sm",
)
_PACKAGES = (
    "*nvidia*",
    "cuda-toolkit-*",
    "libnccl*",
    "linux-image-*",
    "rdma-core",
    "ibverbs-*",
    "netplan.io",
    "network-manager",
    "iputils-ping",
    "nftables",
    "ufw",
    "systemd",
    "python3",
)
_MOST_PCI_DEVICES = 64
_MOST_GIDS = 32


class Answer(TypedDict):
    status: int  # MISSING if there is no such program, and TIMED_OUT if it hangs
    text: str


class Gid(TypedDict):
    index: int
    kind: str
    gid: str


class Rdma(TypedDict):
    name: str
    firmware: str
    state: str
    gids: list[Gid]


class Net(TypedDict):
    name: str
    socket: str
    speed: str


class PciDevice(TypedDict):
    address: str
    attributes: dict[str, str]
    driver: str | None
    is_virtual: bool
    nets: list[Net]
    rdma: list[Rdma]


class Watchdog(TypedDict):
    driver: str | None
    error: str  # why the driver cannot be loaded
    attributes: dict[str, str]


class Hardware(TypedDict):
    machine: str
    cpus: int
    os_release: dict[str, str]
    dgx_release: dict[str, str] | None
    firmware: dict[str, str]
    kernel: str
    kernel_flags: str
    next_boot: grub.Entry | None
    uptime_seconds: int
    memory: dict[str, int]
    disk: dict[str, int]
    driver_module: str | None
    nvidia_smi: dict[str, Answer]
    nvcc: Answer
    packages: dict[str, str]
    held: list[str]
    reboot_for: str | None
    own_files: dict[str, str]  # those that a deploy wrote, by path
    ufw_enabled: bool
    watchdog: Watchdog | None
    pci: list[PciDevice]


def survey(layout: Layout, cuda_home: str, own_paths: list[str]) -> Hardware:
    memory = facts.meminfo()
    disk = shutil.disk_usage(next(path for path in (layout.root, *layout.root.parents) if path.exists()))
    dgx_release = files.read("/etc/dgx-release")
    has_dpkg = run(["dpkg", "--version"], check=False).returncode != MISSING
    return Hardware(
        machine=os.uname().machine,
        cpus=os.cpu_count() or 0,
        os_release=_chosen(files.read("/etc/os-release") or "", _OS_KEYS),
        dgx_release=None if dgx_release is None else _chosen(dgx_release, _DGX_KEYS),
        firmware=_attributes(Path("/sys/class/dmi/id"), _DMI_FILES),
        kernel=_read(Path("/proc/sys/kernel/osrelease")),
        kernel_flags=_read(Path("/proc/cmdline")),
        next_boot=grub.first_entry(),
        uptime_seconds=int(_read(Path("/proc/uptime")).partition(".")[0] or 0),
        memory={name: memory[name] for name in _MEMORY_KEYS if name in memory},
        disk={"total": disk.total, "free": disk.free},
        driver_module=_driver_module(),
        nvidia_smi=_nvidia_smi(),
        nvcc=_answer([str(Path(cuda_home, "bin/nvcc")), "--version"]),
        packages=apt.versions(_PACKAGES),
        held=[name for name in apt.held() if "nvidia" in name] if has_dpkg else [],
        reboot_for=files.read(setup.REBOOT_MARK),
        own_files={path: text for path in own_paths if (text := files.read(path))},
        ufw_enabled=assignments(files.read("/etc/ufw/ufw.conf") or "").get("ENABLED") == "yes",
        watchdog=_watchdog(layout),
        pci=[_pci_device(device) for device in sorted(PCI.glob("*"))[:_MOST_PCI_DEVICES]],
    )


def _driver_module() -> str | None:
    """The line goes on to name who built the module, and where."""
    line = _read(Path("/proc/driver/nvidia/version")).partition("\n")[0]
    return line.partition("(")[0].strip() or None


def _nvidia_smi() -> dict[str, Answer]:
    """A hung nvidia-smi cannot be killed, so it is not asked again."""
    is_hung = gpu.identify()["state"] == "hung"
    answers = {}
    for query in _QUERIES:
        if is_hung:
            answers[query] = Answer(status=TIMED_OUT, text="")
        else:
            answers[query] = _answer(["nvidia-smi", query, "--format=csv,noheader,nounits"])
            is_hung = answers[query]["status"] == TIMED_OUT
    return answers


def _answer(argv: list[str]) -> Answer:
    done = run(argv, timeout=gpu.SECONDS, check=False)
    # A process is named by its whole path.
    text = re.sub(r"(?<=, )/.*/", "", done.stdout + done.stderr)
    return Answer(status=done.returncode, text=text.strip())


def _watchdog(layout: Layout) -> Watchdog | None:
    found = sbsa.survey(layout)
    if not found:
        return None
    device = min(sbsa.DEVICES.glob("sbsa-gwdt.*"))
    timer = min(device.glob("watchdog/*"), default=device)
    attributes = _attributes(timer, _WATCHDOG_FILES)
    return Watchdog(driver=_driver(device), error=found["error"], attributes=attributes)


def _pci_device(device: Path) -> PciDevice:
    nets = []
    for net in sorted(device.glob("net/*")):
        nets.append(Net(name=net.name, socket=_read(net / "phys_port_name"), speed=_read(net / "speed")))
    return PciDevice(
        address=device.name,
        attributes=_attributes(device, _PCI_FILES),
        driver=_driver(device),
        is_virtual=(device / "physfn").exists(),
        nets=nets,
        rdma=[_rdma(folder) for folder in sorted(device.glob("infiniband/*"))],
    )


def _rdma(folder: Path) -> Rdma:
    port = folder / "ports/1"
    gids = []
    for index in range(256):
        # An unused slot cannot be read.
        if kind := _read(port / f"gid_attrs/types/{index}"):
            gids.append(Gid(index=index, kind=kind, gid=_read(port / f"gids/{index}")))
    return Rdma(
        name=folder.name,
        firmware=_read(folder / "fw_ver"),
        state=_read(port / "state"),
        gids=gids[:_MOST_GIDS],
    )


def _driver(device: Path) -> str | None:
    link = device / "driver"
    return link.resolve().name if os.path.lexists(link) else None


def _chosen(text: str, keys: tuple[str, ...]) -> dict[str, str]:
    return {key: value for key, value in assignments(text).items() if key in keys}


def _attributes(folder: Path, names: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name in names if (value := _read(folder / name))}


def _read(path: Path) -> str:
    return (files.read(path) or "").strip()
