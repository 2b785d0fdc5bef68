"""What a replay takes from a report, which is a stranger's file.

Whatever becomes a path, or a word of a command, is held to a narrow form here. Other text is only ever the
content of a file in a simulated host. Fields that are not named here are never looked at.
"""

from ipaddress import IPv4Interface, IPv4Network, IPv6Address
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from sparkfleet.report.document import FORMAT
from sparkfleet.report.file import MOST_BYTES
from sparkfleet.site.fleet import MOST_HOSTS
from sparkfleet.site.stack import Cuda
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node import records


def like(pattern):
    return Annotated[str, Field(pattern=f"^(?:{pattern})$")]


def at_most(count, kind):
    return Annotated[list[kind], Field(max_length=count)]


Name = like(r"[A-Za-z][A-Za-z0-9_-]{0,14}")
Key = like(r"[A-Za-z][A-Za-z0-9_]{0,39}")
Socket = like(r"p[0-9]")
Package = like(r"[a-z0-9][a-z0-9.+-]{0,99}")
Version = like(r"[0-9][A-Za-z0-9.+:~_-]{0,99}")
Label = like(r"[A-Za-z0-9 ._()/-]{0,99}")  # for a file that a shell may read
Text = Annotated[str, Field(max_length=4000)]


class Answer(BaseModel):
    status: Annotated[int, Field(ge=-64, le=255)]
    text: Text


class Gid(BaseModel):
    index: Annotated[int, Field(ge=0, le=255)]
    kind: Text
    gid: IPv6Address


class Rdma(BaseModel):
    name: Name
    firmware: Text
    state: Text
    gids: at_most(256, Gid)


class Net(BaseModel):
    name: Name
    socket: Text
    speed: Text


class PciDevice(BaseModel):
    address: like(r"[0-9a-f]{4,5}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
    attributes: dict[Literal["vendor", "device", "class", "current_link_speed", "current_link_width"], Text]
    is_virtual: bool
    nets: at_most(8, Net)
    rdma: at_most(8, Rdma)


class Watchdog(BaseModel):
    driver: Text | None
    error: Text


class BootEntry(BaseModel):
    kernel: Version
    flags: at_most(200, Text)
    is_default: bool


class Hardware(BaseModel):
    os_release: dict[Literal["NAME", "ID", "VERSION_ID", "PRETTY_NAME"], Label]
    dgx_release: dict[Literal["DGX_NAME", "DGX_SWBUILD_VERSION", "DGX_OTA_VERSION"], Label] | None
    kernel: Version
    kernel_flags: Text
    next_boot: BootEntry | None
    memory: dict[Key, Annotated[int, Field(ge=0)]]
    driver_module: Text | None
    nvidia_smi: dict[Text, Answer]
    nvcc: Answer
    packages: dict[Package, Version]
    held: list[Package]
    reboot_for: Text | None
    own_files: dict[Text, Text]
    watchdog: Watchdog | None
    pci: at_most(64, PciDevice)


class Port(BaseModel):
    name: Name
    socket: Socket
    mtu: Annotated[int, Field(ge=68, le=65535)]
    up: bool
    carrier: bool
    addresses: at_most(16, IPv4Interface)


class Route(BaseModel):
    to: Literal["default"] | IPv4Network
    dev: Text


class Netplan(BaseModel):
    ports: at_most(8, Name)
    dhcp: bool
    configures_others: bool


class Fabric(BaseModel):
    ports: at_most(8, Port)
    routes: at_most(64, Route)
    restricts_arp: bool
    own_netplan: dict[Name, IPv4Interface]
    other_netplans: at_most(16, Netplan)
    cables: dict[Socket, at_most(64, Text)]
    echoes: dict[Text, Text]


class Settings(BaseModel):
    """Those that bear on the checks of the hosts, and that name no place."""

    skip_checks: list[like(r"[a-z-]{1,40}")] = []
    fabric: Literal["auto", "none", "pair", "triangle", "ring", "switch"] = "auto"
    fabric_replace: bool = False
    reboot: bool = False


class Host(BaseModel):
    name: like(r"host-[0-9]{1,3}")
    settings: Settings
    checks: dict[like(r"[a-z-]{1,40}"), Literal["passed", "failed", "skipped", "not run"]]
    hardware: Hardware | None = None
    fabric: Fabric | None = None

    @property
    def failed(self):
        return sorted(check for check, verdict in self.checks.items() if verdict == "failed")


class Stack(BaseModel):
    cuda: Cuda


class Cluster(BaseModel):
    stack: Stack | None
    fabric_subnet: IPv4Network | None
    hosts: at_most(MOST_HOSTS, Host)


def load(path, number=0):
    """One cluster of the report, with those of its hosts whose hardware was recorded."""
    with Path(path).open("rb") as file:
        content = file.read(2 * MOST_BYTES)
        if file.read(1):
            raise InputError(f"{path} is larger than any report. Name the file that deploys/report.py wrote.")
    try:
        cluster = Cluster.model_validate(records.parse(path, content, FORMAT)["clusters"][number])
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path}: {place[:200]!a} is not as a report has it. Ask for another.") from None
    except (records.Damaged, LookupError, TypeError):
        raise InputError(f"{path} is no report with a cluster {number}. Name the whole file.") from None
    cluster.hosts = [host for host in cluster.hosts if host.hardware and host.fabric]
    if not cluster.hosts:
        raise SparkfleetError(f"{path} records no hardware, since no host was reached.")
    return cluster
