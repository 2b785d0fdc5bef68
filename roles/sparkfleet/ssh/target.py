"""A host's `ssh_*` data as arguments of `ssh`. What they mean is left to OpenSSH."""

import os
import pwd
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparkfleet.ssh.child import Child
from sparkfleet_runtime.errors import InputError, SparkfleetError

if TYPE_CHECKING:
    # Importing it here would hold up the start of ansible-core.
    from pydantic import SecretStr

# Those of `ssh_paramiko_connect_kwargs` that have a counterpart among the other data.
PARAMIKO_ARGUMENTS = {
    "allow_agent": "ssh_allow_agent",
    "key_filename": "ssh_key",
    "look_for_keys": "ssh_look_for_keys",
    "passphrase": "ssh_key_password",
    "password": "ssh_password",
    "port": "ssh_port",
    "timeout": "ssh_connect_timeout",
    "username": "ssh_user",
}


@dataclass(frozen=True)
class Target:
    host: str  # a name, an address, or an alias in the SSH config
    arguments: list[str]
    host_key_checking: str | None = None
    connect_timeout: int | None = None
    password: str | None = field(default=None, repr=False)
    passphrase: str | None = field(default=None, repr=False)

    def resolve(self) -> dict[str, str]:
        """The options that `ssh` would log in with, by their names in lower case. It connects to nothing."""
        status, output, errors = Child([program(), "-G", *self.arguments, "--", self.host]).finish()
        if status:
            lines = [line for line in errors.splitlines() if not line.startswith(("Warning", "Pseudo"))]
            reason = "".join(lines[:1]).rstrip(".")
            raise InputError(f"ssh refuses its settings: {reason}. Check the inventory and the SSH config.")
        options = {}
        for line in output.splitlines():
            name, _, value = line.partition(" ")
            options[name] = value
        return options


def program() -> str:
    path = shutil.which("ssh")
    if not path:
        raise SparkfleetError("ssh is not installed here. Install openssh-client.")
    return path


def target_of(name: str, host_data: Mapping[str, Any]) -> Target:
    data = dict(host_data)
    for argument, value in (data.get("ssh_paramiko_connect_kwargs") or {}).items():
        if argument in PARAMIKO_ARGUMENTS:
            data[PARAMIKO_ARGUMENTS[argument]] = value
    timeout = data.get("ssh_connect_timeout")
    return Target(
        host=str(data.get("ssh_hostname") or name),
        arguments=_arguments(data),
        host_key_checking=data.get("ssh_strict_host_key_checking"),
        connect_timeout=round(timeout) if timeout else None,
        password=revealed(data.get("ssh_password") or data.get("login_password")),
        passphrase=revealed(data.get("ssh_key_password")),
    )


def revealed(secret: "SecretStr | str | None") -> str | None:
    if secret is None or isinstance(secret, str):
        return secret or None
    return secret.get_secret_value() or None


def _arguments(data: Mapping[str, Any]) -> list[str]:
    """Of an option the first value counts, and of -F the last."""
    arguments = _config_in_home()
    if user := data.get("ssh_user"):
        arguments += ["-l", str(user)]
    if port := data.get("ssh_port"):
        arguments += ["-p", str(port)]
    keys = data.get("ssh_key") or []
    for key in keys if isinstance(keys, list | tuple) else [keys]:
        path = _absolute(key)
        # -i warns of a missing file, but then takes a % in its name for a token.
        arguments += [f"-oIdentityFile={_quoted(path)}"] if "%" in path else ["-i", path]
    if known_hosts := data.get("ssh_known_hosts_file"):
        arguments.append(f"-oUserKnownHostsFile={_quoted(_absolute(known_hosts))}")
    if data.get("ssh_allow_agent") is False:
        arguments.append("-oIdentityAgent=none")
    if data.get("ssh_look_for_keys") is False and not keys:
        arguments.append("-oIdentityFile=none")
    arguments += data.get("ssh_arguments") or []
    if config := data.get("ssh_config_file"):
        arguments += ["-F", _absolute(config)]
    return arguments


def _config_in_home() -> list[str]:
    """OpenSSH looks in the account's home even where HOME names another. pyinfra follows HOME."""
    config = Path.home() / ".ssh/config"
    is_moved = Path.home() != Path(pwd.getpwuid(os.getuid()).pw_dir)
    return ["-F", str(config)] if is_moved and config.is_file() else []


def _quoted(path: str) -> str:
    escaped = path.replace("%", "%%").replace('"', r"\"")
    return f'"{escaped}"'


def _absolute(path: object) -> str:
    return os.path.abspath(os.path.expanduser(str(path)))
