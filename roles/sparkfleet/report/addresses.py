"""Stand-ins for network addresses, which keep apart what differed and together what shared a subnet."""

import hashlib
import re
import secrets
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address

# An address stays within its private range. Any other goes into 240.0.0.0/4, which nobody has.
_RANGES = [
    IPv4Network(block)
    for block in (
        "10.0.0.0/8",
        "100.64.0.0/10",
        "127.83.0.0/16",
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.168.0.0/16",
    )
]
_UNUSED = IPv4Network("240.0.0.0/4")
_NOBODYS = [IPv4Network(block) for block in ("0.0.0.0/8", "127.0.0.0/16", "224.0.0.0/4", "255.0.0.0/8")]
_NETWORK_BITS = 24

_MAC = r"[0-9a-f]{2}(?:[:-][0-9a-f]{2}){5,}"
_IPV6 = r"[0-9a-f:]{2,45}(?<=[0-9a-f:])"
_IPV4 = r"\d{1,3}(?:\.\d{1,3}){3}"
_HARDWARE = re.compile(rf"(?<![0-9a-z])(?:{_MAC}(?![0-9a-z])|(?:enx|wlx)[0-9a-f]{{12}})", re.IGNORECASE)
_SIX = re.compile(rf"(?<![0-9a-z])(?=[0-9a-f]*:[0-9a-f]*:){_IPV6}(?![0-9a-z]|\.\d)", re.IGNORECASE)
_FOUR = re.compile(rf"(?<!\d)(?<!\d\.)(?P<address>{_IPV4})(?!\.?\d)(?:/(?P<length>\d\d?)\b)?")
_BEFORE_A_VERSION = re.compile(
    r"([=<>~]=|\bv|\.so\.|\b(version|release|firmware|fw|fw_ver|bios|driver|cuda|nccl"
    r"|cu(blas|dnn|fft|rand|solver|sparse|file|pti)\w*|nvidia[-_][\w-]+)[ :='\"(-]{1,4})$",
    re.IGNORECASE,
)
_AFTER_A_VERSION = re.compile(r"-(py|cp)\d|-\d+ubuntu|\.dist-info|\+cu")


class Addresses:
    def __init__(self) -> None:
        self.known: set[str] = set()  # which are addresses wherever they stand
        self.versions: set[str] = set()  # which only look like addresses
        # It is never stored, so nobody can work back from a stand-in.
        self._key = secrets.token_bytes(16)
        self._numbers: dict[object, int] = {}

    def replace(self, text: str) -> str:
        text = _HARDWARE.sub(self._hardware, text)
        text = _SIX.sub(self._six, text)
        return _FOUR.sub(self._four, text)

    def _ipv4(self, address: IPv4Address) -> IPv4Address:
        """Each bit is flipped or not by the bits before it, so a shared prefix stays one, of any length."""
        if any(address in block for block in _NOBODYS):
            return address
        block = next((block for block in _RANGES if address in block), _UNUSED)
        number = int(address)
        flips = 1 << (31 - block.prefixlen)  # so that no address stands for itself
        for bit in range(block.prefixlen + 1, _NETWORK_BITS):
            prefix = f"{bit} {number >> (32 - bit)}".encode()
            flips |= (hashlib.blake2s(prefix, key=self._key).digest()[0] & 1) << (31 - bit)
        return block.network_address + ((number ^ flips) & int(block.hostmask))

    def _four(self, match: re.Match[str]) -> str:
        try:
            original = IPv4Interface(match[0])
        except ValueError:
            try:
                # What follows the slash is no length.
                return f"{self._ipv4(IPv4Address(match['address']))}/{match['length']}"
            except ValueError:
                return match[0]
        if self._is_version(match) or original.network.prefixlen < 8:
            return match[0]
        address = self._ipv4(original.ip)
        if not match["length"]:
            return str(address)
        interface = IPv4Interface(f"{address}/{match['length']}")
        is_subnet = original.ip == original.network.network_address
        return str(interface.network if is_subnet else interface)

    def _is_version(self, match: re.Match[str]) -> bool:
        """In doubt it is an address."""
        if match["address"] in self.known or match["length"]:
            return False
        before = match.string[max(0, match.start() - 50) : match.start()]
        if _BEFORE_A_VERSION.search(before) or _AFTER_A_VERSION.match(match.string, match.end()):
            return True
        return match["address"] in self.versions

    def _six(self, match: re.Match[str]) -> str:
        found = match[0]
        groups = re.findall(r"[0-9a-f]+", found, re.IGNORECASE)
        # One group alone is C++, as in "c10::(anonymous namespace)".
        if len(groups) < 2 and not re.fullmatch(r"[23f]\w{3}::", found):
            return found
        # A port or a colon may follow.
        for candidate in (found, found.rpartition(":")[0]):
            try:
                address = IPv6Address(candidate)
            except ValueError:
                continue
            stand_in = self._ipv6(address)
            is_gid = len(candidate) == len(_in_groups(address))
            return (_in_groups(stand_in) if is_gid else str(stand_in)) + found[len(candidate) :]
        if [len(group) for group in groups] == [4, 4, 4, 4]:
            return f"0200:0000:0000:{self._number(found.lower()):04x}"  # an InfiniBand GUID
        return found

    def _ipv6(self, address: IPv6Address) -> IPv6Address:
        if address.ipv4_mapped:
            return IPv6Address(f"::ffff:{self._ipv4(address.ipv4_mapped)}")
        if int(address) <= 1:
            return address
        network, host = divmod(int(address), 1 << 64)
        prefix = "fe80:" if address.is_link_local else f"2001:db8:{self._number(('network', network)):x}:"
        return IPv6Address(f"{prefix}:{self._number(host) if host else 0:x}")

    def _hardware(self, match: re.Match[str]) -> str:
        is_interface = match[0][2] in "xX"
        digits = match[0][3:] if is_interface else re.sub("[:-]", "", match[0])
        if set(digits.lower()) in ({"0"}, {"f"}):
            return match[0]
        stand_in = b"\x02" + self._number(digits.lower()).to_bytes(5)
        return match[0][:3] + stand_in.hex() if is_interface else stand_in.hex(":")

    def _number(self, thing: object) -> int:
        return self._numbers.setdefault(thing, len(self._numbers) % 0xFFFF + 1)


def _in_groups(address: IPv6Address) -> str:
    """As the kernel writes a GID. Newer Pythons would end it with an IPv4 address."""
    return address.packed.hex(":", 2)
