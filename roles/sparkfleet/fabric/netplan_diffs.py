"""Diffs of netplan files, which may hold the passwords of Wi-Fi, 802.1X or a tunnel."""

import difflib

import yaml

from sparkfleet.fabric.netplan import MAX_BYTES
from sparkfleet_runtime.node.masking import MASK

# Only the values of these keys are shown, since a list of the secret ones would miss some.
_PUBLIC = {
    "addresses",
    "connection.autoconnect-priority",
    "dhcp4",
    "dhcp6",
    "driver",
    "gateway4",
    "link-local",
    "macaddress",
    "metric",
    "mtu",
    "name",
    "optional",
    "renderer",
    "set-name",
    "to",
    "version",
    "via",
}


def between(path: str, old: str, new: str) -> str:
    """An empty text stands for no file. Comments are left out, as a password may have been put in one."""
    old_name = path if old else "/dev/null"
    new_name = path if new else "/dev/null"
    return "".join(difflib.unified_diff(_public_lines(old), _public_lines(new), old_name, new_name))


def _public_lines(text: str) -> list[str]:
    try:
        root = yaml.compose(text[:MAX_BYTES], yaml.BaseLoader)
        if root is None:
            return []
        _mask(root, False, set())
        return yaml.serialize(root, Dumper=yaml.BaseDumper, width=200).splitlines(keepends=True)
    except (yaml.YAMLError, RecursionError):
        return ["# This is not YAML, and so is not shown.\n"]


def _mask(node: yaml.Node, is_public: bool, seen: set[tuple[int, bool]]) -> None:
    """An alias leads to one node from several keys, and that is masked if any of them asks for it."""
    if (id(node), is_public) in seen:
        return
    seen.add((id(node), is_public))
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            _mask(value, isinstance(key, yaml.ScalarNode) and key.value in _PUBLIC, seen)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _mask(item, is_public, seen)
    elif not is_public:
        node.value = MASK
