"""What OpenSSH would do to reach a host, as `ssh -G` tells it."""

import os
import pwd
import re
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkfleet_runtime.errors import InputError, SparkfleetError


@dataclass(frozen=True)
class Route:
    config_file: str | None  # from -F
    options: dict[str, list[str]]

    def get(self, option: str) -> str:
        return self.options.get(option, [""])[0]

    @property
    def destination(self) -> tuple[str, ...]:
        """Equal for two names of one machine."""
        proxy = self.get("proxyjump") or self.expand(self.get("proxycommand"))
        return self.get("hostname"), self.get("port"), proxy

    def expand(self, text: str) -> str:
        """Fills in the %-tokens, which `ssh -G` leaves in commands and in the names of keys."""
        options = {"h": "hostname", "n": "host", "p": "port", "r": "user"}
        tokens = {token: self.get(option) for token, option in options.items()}
        tokens |= {"%": "%", "d": str(Path.home()), "u": pwd.getpwuid(os.getuid()).pw_name}
        return re.sub(r"%(.)", lambda found: tokens.get(found[1], found[0]), text)

    def files(self, option: str) -> list[str]:
        """Those of the option's files that exist."""
        named = self.options.get(option, ())
        paths = (path if os.path.isfile(path) else os.path.expanduser(self.expand(path)) for path in named)
        return list(dict.fromkeys(os.path.abspath(path) for path in paths if os.path.isfile(path)))


def find_route(ansible: Mapping[str, Any]) -> Route:
    """`ansible` holds the options of Ansible's ssh connection."""
    arguments = [*_from_home(), *_arguments(ansible)]
    done = run("ssh", "-G", *arguments, "--", ansible["host"])
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if not line.startswith(("Warning", "Pseudo"))]
        reason = "".join(lines[:1]).rstrip(".")
        raise InputError(f"ssh refuses its settings: {reason}. Check ansible_* and the SSH config file.")
    options: dict[str, list[str]] = {}
    for line in done.stdout.splitlines():
        name, _, value = line.partition(" ")
        options.setdefault(name, []).append(value)
    config_files = re.findall(r"(?:^|\0)-F\0?([^\0]+)", "\0".join(arguments))
    return Route(config_files[-1] if config_files else None, options)


def run(*argv: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise SparkfleetError(f"{argv[0]} is not installed here. Install openssh-client.") from None


def _from_home() -> list[str]:
    """OpenSSH looks in the account's home even where HOME names another. pyinfra follows HOME."""
    config = Path.home() / ".ssh/config"
    is_moved = Path.home() != Path(pwd.getpwuid(os.getuid()).pw_dir)
    return ["-F", str(config)] if is_moved and config.is_file() else []


def _arguments(ansible: Mapping[str, Any]) -> Iterator[str]:
    """In Ansible's order, since the first value of an option counts."""
    yield from _split(ansible, "ssh_args")
    if not ansible["host_key_checking"]:
        yield "-oStrictHostKeyChecking=no"
    for flag, option in (("-p", "port"), ("-l", "remote_user"), ("-i", "private_key_file")):
        if ansible[option]:
            yield from (flag, os.path.expanduser(str(ansible[option])))
    yield from _split(ansible, "ssh_common_args")
    yield from _split(ansible, "ssh_extra_args")


def _split(ansible: Mapping[str, Any], option: str) -> list[str]:
    try:
        return shlex.split(ansible[option] or "")
    except ValueError:
        raise InputError(f"ansible_{option} has a quote that is not closed.") from None
