from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, PlainValidator

from sparkfleet.site.settings.fields import PER_HOST, NodePath, Section, Text, like, lower


def _fingerprint(value: object) -> object:
    """gpg prints it in groups of four."""
    return "".join(value.split()).upper() if isinstance(value, str) else value


def _block(value: object) -> IPv4Network | None:
    if value is None:
        return None
    try:
        block = IPv4Network(str(value).strip())
    except ValueError:
        block = None
    if not block or block.prefixlen > 21:
        raise ValueError(f"expected room for eight /24 subnets, as in 10.200.0.0/21, found {value!r:.60}")
    return block


def _preloadable(path: Path) -> Path:
    if {" ", ":"} & set(str(path)):
        raise ValueError("holds a blank or a colon, which LD_PRELOAD cannot. Move the library")
    return path


Fabric = Literal["auto", "none", "pair", "triangle", "ring", "switch"]

_REPOSITORY = like(r"(https?://|file:/)[^\s@]+", "an http, https or file URL without credentials")


class HardwareSettings(Section):
    """CUDA and the fabric"""

    reboot: Annotated[bool, PER_HOST] = False
    """Whether a deploy may reboot the host, for a new driver, kernel, firmware or boot flag."""

    cuda_repository: Annotated[Annotated[Text, _REPOSITORY] | None, PER_HOST] = None
    """A mirror of NVIDIA's CUDA repository, for a host that lacks both the toolkit and that repository."""

    cuda_key: Annotated[
        Text, BeforeValidator(_fingerprint), like(r"[0-9A-F]{40}", "a fingerprint of 40 hex digits"), PER_HOST
    ] = "EB693B3035CD5710E231E123A4B469963BF863CC"
    """The fingerprint of the key that must have signed that repository. By default, NVIDIA's."""

    fabric: Annotated[Fabric, BeforeValidator(lower)] = "auto"
    """How the hosts are cabled: `none`, `pair`, `triangle`, `ring`, `switch`, or `auto` to find out."""

    fabric_subnet: Annotated[IPv4Network | None, PlainValidator(_block)] = None
    """A /21 for the fabric's addresses. By default one within 10.192.0.0/12, chosen by the cluster's name."""

    fabric_replace: bool = False
    """Whether to replace a configuration of the ConnectX-7 ports that sparkfleet did not write."""

    nccl_library: Annotated[NodePath, AfterValidator(_preloadable)] | None = None
    """A `libnccl.so.2` on the nodes, to use in place of the stack's."""
