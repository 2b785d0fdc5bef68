"""Refuses a huge host range before Ansible has filled the memory with its names."""

import re

from ansible.errors import AnsibleError
from ansible.plugins import inventory

_MAX_NAMES = 50_000
_RANGE = re.compile(r"\[(?P<first>\w*):(?P<last>\w+)(:(?P<step>\d+))?\]", re.ASCII)


def limit_ranges() -> None:
    expand = inventory.expand_hostname_range

    def expand_if_small(line: str) -> list[str]:
        if _count(line) > _MAX_NAMES:
            raise AnsibleError(f"{line:.60} names over {_MAX_NAMES} hosts. Check its host ranges")
        return list(expand(line))

    inventory.expand_hostname_range = expand_if_small


def _count(pattern: str) -> int:
    count = 1
    for bounds in _RANGE.finditer(pattern):
        first, last = bounds["first"] or "0", bounds["last"]
        if first.isdecimal() and last.isdecimal():
            span = int(last) - int(first)
        else:
            span = ord(last[0]) - ord(first[0])
        step = int(bounds["step"] or 1) or 1
        count *= abs(span) // step + 1
    return count
