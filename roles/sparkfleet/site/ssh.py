"""Ansible's SSH options as pyinfra host data.

OpenSSH itself works out what they and ~/.ssh/config mean, because paramiko reads only part of that language.
The outcome is written to a flat file per host, which paramiko and `ssh -F` understand alike.
"""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from sparkfleet_runtime.errors import InputError, SparkfleetError

_KEPT = ("identitiesonly", "identityagent", "serveraliveinterval", "kexalgorithms", "ciphers", "loglevel")
_POLICIES = {"false": "no", "accept-new": "accept-new"}  # Nobody is asked: `ask` refuses as `yes` does.


@dataclass(frozen=True)
class Route:
    """What OpenSSH would do to reach a host."""

    arguments: list[str]
    options: dict[str, list[str]]

    def get(self, option: str) -> str:
        return self.options.get(option, [""])[0]

    @property
    def destination(self) -> tuple[str, ...]:
        """Equal for two names of one machine."""
        return tuple(self.get(option) for option in ("hostname", "port", "proxyjump", "proxycommand"))


def find_route(ansible: Mapping[str, Any]) -> Route:
    arguments = list(_arguments(ansible))
    done = _run("ssh", "-G", *arguments, "--", ansible["host"])
    if done.returncode:
        reason = " ".join(done.stderr.strip().splitlines()[:1])
        raise InputError(f"ssh refuses its settings: {reason}. Check ansible_* and the SSH config file.")
    options: dict[str, list[str]] = {}
    for line in done.stdout.splitlines():
        name, _, value = line.partition(" ")
        options.setdefault(name, []).append(value)
    return Route(arguments, options)


def host_data(route: Route, key: str | None) -> dict[str, object]:
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    (folder / "config").write_text("Host *\n" + "".join(f"  {line}\n" for line in _config(route)))
    data: dict[str, object] = {
        "ssh_hostname": route.get("hostname"),
        "ssh_port": int(route.get("port")),
        "ssh_user": route.get("user"),
        "ssh_config_file": str(folder / "config"),
        **_host_key_data(route, folder / "known_hosts"),
    }
    # Given a key, pyinfra leaves the agent out and asks for the key's passphrase.
    if key and not (os.environ.get("SSH_AUTH_SOCK") and _is_locked(key)):
        data["ssh_key"] = key
    elif len(identities := _identities(route)) > 1:
        data["ssh_paramiko_connect_kwargs"] = {"key_filename": identities}  # pyinfra would try only one.
    return data


def _arguments(ansible: Mapping[str, Any]) -> Iterator[str]:
    """In Ansible's order, since the first value of an option counts."""
    yield from _split(ansible, "ssh_args")
    if not ansible["host_key_checking"]:
        yield "-oStrictHostKeyChecking=no"
    for flag, option in (("-p", "port"), ("-l", "remote_user"), ("-i", "private_key_file")):
        if ansible[option]:
            yield from (flag, str(ansible[option]))
    yield from _split(ansible, "ssh_common_args")
    yield from _split(ansible, "ssh_extra_args")


def _split(ansible: Mapping[str, Any], option: str) -> list[str]:
    try:
        return shlex.split(ansible[option] or "")
    except ValueError:
        raise InputError(f"ansible_{option} has a quote that is not closed.") from None


def _config(route: Route) -> Iterator[str]:
    for path in _identities(route):
        yield f"IdentityFile {_quoted(path)}"
    for path in route.options.get("certificatefile", ()):
        yield f"CertificateFile {_quoted(_expanded(path, route))}"
    for option in _KEPT:
        if (value := route.get(option)) and not re.match(r"\$|SSH_AUTH_SOCK", value):
            yield f"{option} {_quoted(value)}"
    if command := _proxy_command(route):
        yield f"ProxyCommand {command}"


def _proxy_command(route: Route) -> str:
    if not (jumps := route.get("proxyjump")):
        command = route.get("proxycommand").replace("%n", route.get("host"))
        return shlex.join(["sh", "-c", command]) if command else ""  # paramiko uses no shell.
    # The command that OpenSSH makes of ProxyJump: jump hosts get the config file and no other argument.
    earlier, _, last = jumps.rpartition(",")
    config = re.findall(r"(?:^|\0)-F\0?([^\0]+)", "\0".join(route.arguments))[-1:]
    words = ["ssh", *(f"-F{file}" for file in config), *([f"-J{earlier}"] if earlier else [])]
    return shlex.join([*words, "-W", f"[{route.get('hostname')}]:{route.get('port')}", f"ssh://{last}"])


def _identities(route: Route) -> list[str]:
    paths = dict.fromkeys(_expanded(path, route) for path in route.options.get("identityfile", ()))
    return [path for path in paths if os.path.isfile(path)]


def _expanded(path: str, route: Route) -> str:
    tokens = {"%": "%", "d": str(Path.home()), "h": route.get("hostname"), "r": route.get("user")}
    if os.path.isfile(path):
        return os.path.abspath(path)
    return os.path.expanduser(re.sub(r"%(.)", lambda found: tokens.get(found[1], found[0]), path))


def _quoted(text: str) -> str:
    return '"{}"'.format(text.replace("%", "%%"))


def _host_key_data(route: Route, own_file: Path) -> dict[str, str]:
    policy = _POLICIES.get(route.get("stricthostkeychecking"), "yes")
    listed = f"{route.get('userknownhostsfile')} {route.get('globalknownhostsfile')}"
    files = [os.path.expanduser(file) for file in re.split(r" (?=[/~])", listed)]
    host, port = route.get("hostname"), route.get("port")
    name = host if port == "22" else f"[{host}]:{port}"
    keys = _known_keys(route.get("hostkeyalias") or name, files) if policy != "no" else []
    own_file.write_text("".join(f"{name} {key}\n" for key in keys))
    learns = policy == "accept-new" and not keys and os.path.isabs(files[0])
    file = files[0] if learns else str(own_file)
    return {"ssh_known_hosts_file": file, "ssh_strict_host_key_checking": policy}


def _known_keys(name: str, files: list[str]) -> list[str]:
    """Looked up by OpenSSH: paramiko knows no wildcards, and gives up on a file at its first @marker."""
    found = (_run("ssh-keygen", "-F", name, "-f", file).stdout for file in files if os.path.isfile(file))
    entries = [line.split() for text in found for line in text.splitlines()]
    revoked = [entry[2:4] for entry in entries if entry[0] == "@revoked"]
    return [
        " ".join(entry[1:3]) for entry in entries if entry[0][0] not in "#@" and entry[1:3] not in revoked
    ]


@cache
def _is_locked(key: str) -> bool:
    return _run("ssh-keygen", "-y", "-P", "", "-f", key).returncode != 0


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Lasts as long as this process."""
    return tempfile.TemporaryDirectory(prefix="sparkfleet-ssh-")


def _run(*argv: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise SparkfleetError(f"{argv[0]} is not installed here. Install openssh-client.") from None
