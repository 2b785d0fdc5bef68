"""The keys that a host may present."""

import os
import re
from pathlib import Path

from sparkfleet.site.ssh.route import Route, run

_POLICIES = {"false": "no", "accept-new": "accept-new"}  # Nobody is asked: `ask` refuses, as `yes` does.


def host_key_data(route: Route, own_file: Path) -> dict[str, str]:
    policy = _POLICIES.get(route.get("stricthostkeychecking"), "yes")
    host, port = route.get("hostname"), route.get("port")
    name = host if port == "22" else f"[{host}]:{port}"
    files = _files(route)
    entries = _entries(route.get("hostkeyalias") or name, files) if policy != "no" else []
    revoked = [entry[2:4] for entry in entries if entry[0] == "@revoked"]
    keys = [entry[1:3] for entry in entries if not entry[0].startswith("@") and entry[1:3] not in revoked]
    own_file.write_text("".join(f"{name} {' '.join(key)}\n" for key in keys))
    if policy == "accept-new" and not entries and files:
        Path(files[0]).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return {"ssh_known_hosts_file": files[0], "ssh_strict_host_key_checking": policy}
    strict = "no" if policy == "no" else "yes"
    return {"ssh_known_hosts_file": str(own_file), "ssh_strict_host_key_checking": strict}


def _files(route: Route) -> list[str]:
    """`ssh -G` joins them with spaces, which their names may hold too."""
    listed = (route.get("userknownhostsfile"), route.get("globalknownhostsfile"))
    files = [file for text in listed if text != "none" for file in re.split(r" (?=[/~])", text)]
    if (
        files
        and files[0].endswith("/.ssh/known_hosts")
        and os.path.isfile(own := Path.home() / ".ssh/known_hosts")
    ):
        files.append(str(own))  # Where HOME is not the account's.
    return list(dict.fromkeys(map(os.path.expanduser, files)))


def _entries(name: str, files: list[str]) -> list[list[str]]:
    """Looked up by OpenSSH: paramiko knows no wildcards, and gives up on a file at its first @marker."""
    found = (run("ssh-keygen", "-F", name, "-f", file).stdout for file in files if os.path.isfile(file))
    return [line.split() for text in found for line in text.splitlines() if not line.startswith("#")]
