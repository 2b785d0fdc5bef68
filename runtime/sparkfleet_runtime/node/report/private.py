"""What this node knows that must not be in a report, so that it can be found in any text."""

import os
import pwd
import re
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import files, masking
from sparkfleet_runtime.node.cuda.survey import assignments
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import keys, units

_PEOPLE = range(1000, 60000)  # user ids
_MOST_HOSTS = 500  # A list that blocks advertising has many thousands.
_NUMBER_FILES = (
    "etc/machine-id",
    "sys/class/dmi/id/*_serial",
    "sys/class/dmi/id/*_asset_tag",
    "sys/class/nvme/*/serial",
    "sys/class/infiniband/*/*_guid",
)
_NETWORK_FILES = (
    "etc/netplan/*",
    "etc/NetworkManager/system-connections/*",
    "run/NetworkManager/system-connections/*",
)
# A value in YAML, in either style, or in one of NetworkManager's files.
_VALUE = r"""[ \t]*(?:"([^"\n]+)"|'([^'\n]+)'|([^\s"'{}][^\n,{}]*))"""
_PASSWORD = re.compile(rf"""(?:password|psk|\bkey|\bprivate|\bshared)["']?[:=]{_VALUE}""")
_SSID = re.compile(rf"^ssid={_VALUE}", re.MULTILINE)
_ACCESS_POINTS = re.compile(r"^( *)access-points:.*\n( +)(?:.*\n)(?:\1 +.*\n|\n)*", re.MULTILINE)
_KEY = r"""(?:"([^"\n]+)"|'([^'\n]+)'|([^\s"'#{][^\n:]*)):"""


class Private(TypedDict):
    hostname: str
    users: list[str]
    names: list[str]  # of other hosts, domains and wireless networks
    numbers: list[str]  # that identify the machine or a part of it
    secrets: list[str]


def survey(layout: Layout) -> Private:
    return Private(
        hostname=os.uname().nodename,
        users=_users(),
        names=[*_host_names(), *_wifi_names()],
        numbers=_numbers(),
        secrets=[*_secrets(layout), *_secrets(units.layout_in_use(layout))],
    )


def network_passwords() -> list[str]:
    """These never leave the node."""
    found = []
    for text in _texts(_NETWORK_FILES):
        found += _matches(_PASSWORD, text)
    return found


def _users() -> list[str]:
    found = []
    for account in pwd.getpwall():
        if account.pw_uid in _PEOPLE or str(account.pw_uid) == os.environ.get("SUDO_UID"):
            full_name = account.pw_gecos.partition(",")[0]
            found += [account.pw_name, full_name]
    return found


def _host_names() -> list[str]:
    found = []
    for line in (files.read("/etc/hosts") or "").splitlines()[:_MOST_HOSTS]:
        names = line.partition("#")[0].split()[1:]
        found += [name for name in names if not name.startswith(("localhost", "ip6-"))]
    for domains in re.findall(r"^(?:search|domain)\s(.*)", files.read("/etc/resolv.conf") or "", re.M):
        found.extend(domains.split())
    return found


def _wifi_names() -> list[str]:
    found = []
    for text in _texts(_NETWORK_FILES):
        found += _matches(_SSID, text)
        found += _matches(re.compile(rf"access-points: *{{ *{_KEY}"), text)
        for block in _ACCESS_POINTS.finditer(f"{text}\n"):
            if len(block[2]) > len(block[1]):
                found += _matches(re.compile(f"^{block[2]}{_KEY}", re.MULTILINE), block[0])
    return found


def _numbers() -> list[str]:
    found = [text.strip() for text in _texts(_NUMBER_FILES)]
    found.append(assignments(files.read("/etc/dgx-release") or "").get("DGX_SERIAL_NUMBER", ""))
    # A maker that has no number writes a word such as "Unknown".
    return [number for number in found if len(number) >= masking.SHORTEST and re.search(r"\d", number)]


def _secrets(layout: Layout) -> list[str]:
    """With the vault closed, the controller knows none of these."""
    found = list(keys.accepted(layout).values())
    for path in sorted(layout.secrets.glob("*")):
        text = files.read(path) or ""
        if path.suffix != ".json":
            found.append(text)
            continue
        # A build's order is private only for its variables and its URLs.
        for name, value in re.findall(r'"(\w+)": "([^"]+)"', text):
            found += masking.in_variables({name: value} if name.isupper() else {"": value})
    # As text, since a damaged record still holds the launch's variables.
    for path in sorted(layout.root.glob("*.json")):
        text = files.read(path) or ""
        for variables in re.findall(r'"env": \{(.*?)(?:\}[,\n]|\Z)', text, re.DOTALL):
            found += masking.in_variables(dict(re.findall(r'"(\w+)": "([^"\n]+)"', variables)))
    return found


def _texts(patterns: tuple[str, ...]) -> list[str]:
    found = []
    for pattern in patterns:
        for path in sorted(Path("/").glob(pattern)):
            found.append(files.read(path) or "")
    return found


def _matches(pattern: re.Pattern[str], text: str) -> list[str]:
    """Of each match, the one group that took part."""
    return ["".join(groups).strip() for groups in pattern.findall(text)]
