"""Collects what is wrong with an inventory, so that one run reports all of it."""

from sparkfleet.site import secrets
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.wording import some

_MOST = 30


class Mistakes:
    def __init__(self) -> None:
        self._hosts: dict[str, dict[str, None]] = {}

    def add(self, message: str, *hosts: str) -> None:
        self._hosts.setdefault(message, {}).update(dict.fromkeys(hosts))

    def raise_any(self) -> None:
        """One line a mistake, however many hosts share it."""
        lines = [f"{some(hosts)}: {message}" if hosts else message for message, hosts in self._hosts.items()]
        if len(lines) > _MOST:
            lines[_MOST:] = [f"... and {len(lines) - _MOST} more."]
        if lines:
            raise InputError(secrets.masked("\n".join(lines)))
