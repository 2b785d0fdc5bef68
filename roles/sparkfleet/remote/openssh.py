"""OpenSSH's own client, aimed as pyinfra's connection is: it moves bulk data far faster than paramiko."""

import os
from collections.abc import Iterator

from pyinfra.context import ctx_state

from sparkfleet.remote.node import Node

# AES-GCM has instructions of its own on every CPU we meet; the default cipher has not.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "Ciphers=^aes128-gcm@openssh.com")
_FILES = {"ssh_key": "-i", "ssh_config_file": "-F"}
_VALUES = {"ssh_user": "-l", "ssh_port": "-p", "ssh_strict_host_key_checking": "-oStrictHostKeyChecking="}


def ssh_command(node: Node) -> list[str]:
    """Ends with the host. It never prompts, so it fails where the login needs a password."""
    data = ctx_state.get().inventory.get_host(node.name).data.dict()
    return ["ssh", *_arguments(data), "--", str(data.get("ssh_hostname") or node.name)]


def _arguments(data: dict[str, object]) -> Iterator[str]:
    yield from (f"-o{option}" for option in _OPTIONS)
    yield from (f"{flag}{data[name]}" for name, flag in _VALUES.items() if data.get(name))
    yield from (flag + _path(data[name]) for name, flag in _FILES.items() if data.get(name))
    if known := data.get("ssh_known_hosts_file"):
        yield '-oUserKnownHostsFile="{}"'.format(_path(known).replace("%", "%%"))


def _path(value: object) -> str:
    return os.path.abspath(os.path.expanduser(str(value)))
