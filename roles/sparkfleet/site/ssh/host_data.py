"""A route as the `ssh_*` data of a pyinfra host."""

import logging
import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from pyinfra import logger

from sparkfleet.site.ssh import proxy
from sparkfleet.site.ssh.host_keys import host_key_data
from sparkfleet.site.ssh.route import Route, run

_KEPT = ("identitiesonly", "identityagent", "serveraliveinterval", "kexalgorithms", "ciphers", "loglevel")


def host_data(route: Route, key: str | None) -> dict[str, object]:
    # It logs a traceback for a failed connection, which pyinfra then reports in one line.
    logging.getLogger("paramiko.transport").setLevel(logging.CRITICAL)
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    lines = list(_config(route))
    if command := proxy.command(route):
        # In a file, because paramiko and OpenSSH unquote a ProxyCommand differently.
        (folder / "proxy").write_text(f"exec {command}\n")
        lines.append(f"ProxyCommand sh {shlex.quote(str(folder / 'proxy'))}")
        proxy.use_sockets()
    (folder / "config").write_text("Host *\n" + "".join(f"  {line}\n" for line in lines))
    return {
        "ssh_hostname": route.get("hostname"),
        "ssh_port": int(route.get("port")),
        "ssh_user": route.get("user"),
        **_key_data(route, key and os.path.expanduser(key)),
        "ssh_config_file": str(folder / "config"),
        **host_key_data(route, folder / "known_hosts"),
    }


def _config(route: Route) -> Iterator[str]:
    values = [
        (option, file) for option in ("identityfile", "certificatefile") for file in route.files(option)
    ]
    for option, value in (*values, *((option, route.get(option)) for option in _KEPT)):
        if value and not value.startswith(("$", "SSH_AUTH_SOCK")):
            yield '{} "{}"'.format(option, value.replace("%", "%%").replace('"', r"\""))


def _key_data(route: Route, key: str | None) -> dict[str, object]:
    # Given a key, pyinfra leaves the agent out and asks for the key's passphrase.
    if key and _is_private_key(key) and not (os.environ.get("SSH_AUTH_SOCK") and _is_locked(key)):
        return {"ssh_key": key}
    # Of the config file's keys it would try only the first.
    files = route.files("identityfile")
    return {"ssh_paramiko_connect_kwargs": {"key_filename": files}} if files else {}


@cache
def _is_private_key(key: str) -> bool:
    """As OpenSSH does, we warn of one that is not and go on with the agent and the usual keys."""
    with suppress(OSError):
        if b"PRIVATE KEY" in Path(key).read_bytes():
            return True
    logger.warning(f"{key} is not a private key that can be read. Check ansible_ssh_private_key_file.")
    return False


@cache
def _is_locked(key: str) -> bool:
    return run("ssh-keygen", "-y", "-P", "", "-f", key).returncode != 0


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Lasts as long as this process."""
    return tempfile.TemporaryDirectory(prefix="sparkfleet-ssh-")
