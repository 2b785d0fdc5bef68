"""How a controller reaches the hosts: SSH settings and an ordinary Ansible inventory."""

import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from sparkfleet.sandbox.host import Host

USER = "spark"


def write_ssh_settings(folder: Path, hosts: Sequence[Host]) -> None:
    known = [f"{name} {host.public_key}\n" for host in hosts for name in (host.name, host.address)]
    (folder / "known_hosts").write_text("".join(known))
    aliases = "".join(f"Host {host.name}\n  HostName {host.address}\n" for host in hosts)
    settings = {
        "User": USER,
        "IdentityFile": _quoted(folder / "id_ed25519"),
        "IdentitiesOnly": "yes",
        "UserKnownHostsFile": _quoted(folder / "known_hosts"),
        "StrictHostKeyChecking": "yes",
        "UpdateHostKeys": "no",
        # The default key exchange costs both ends about a tenth of a second of CPU.
        "KexAlgorithms": "curve25519-sha256",
        "BatchMode": "yes",
        "ConnectTimeout": "10",
        "LogLevel": "ERROR",
    }
    config = folder / "ssh_config"
    config.write_text(aliases + "Host *\n" + "".join(f"  {key} {value}\n" for key, value in settings.items()))
    # ssh takes its settings file from no variable, so `sandbox run` puts these first on PATH.
    (folder / "bin").mkdir(exist_ok=True)
    for tool in ("ssh", "scp", "sftp"):
        wrapper = folder / "bin" / tool
        command = shlex.join([shutil.which(tool, path="/usr/bin:/bin") or tool, "-F", str(config)])
        wrapper.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        wrapper.chmod(0o755)


def write_inventory(
    path: Path,
    folder: Path,
    hosts: Sequence[Host],
    variables: Mapping[str, object],
    host_variables: Mapping[str, Mapping[str, object]],
) -> None:
    group = {
        "hosts": {
            host.name: {"ansible_host": host.address, **host_variables.get(host.name, {})} for host in hosts
        },
        "vars": {
            "ansible_user": USER,
            "ansible_ssh_private_key_file": str(folder / "id_ed25519"),
            "ansible_ssh_common_args": shlex.join(["-F", str(folder / "ssh_config")]),
            "sparkfleet_stack": "sandbox",
            "sparkfleet_wheelhouse": "/mirror/wheels",
            **variables,
        },
    }
    path.write_text(yaml.safe_dump({"sparks": group}, sort_keys=False))


def model_in(inventory: Path) -> str | None:
    """None also for an inventory that an edit has broken, since `sandbox up` writes it anew."""
    try:
        return str(yaml.safe_load(inventory.read_bytes())["sparks"]["vars"]["sparkfleet_model"])
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return None


def _quoted(path: Path) -> str:
    return '"{}"'.format(str(path).replace("%", "%%"))
