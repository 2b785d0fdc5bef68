"""Jump hosts and proxy commands."""

import shlex
import socket
import subprocess

from pyinfra.connectors.sshuserclient import client

from sparkfleet.site.ssh.route import Route


def command(route: Route) -> str:
    """A shell line whose standard input and output lead to the host. Empty for a direct route."""
    if not (jumps := route.get("proxyjump")):
        return route.expand(route.get("proxycommand"))
    # What OpenSSH makes of ProxyJump: jump hosts get the config file and no other argument.
    earlier, _, last = jumps.rpartition(",")
    options = [f"{flag}{value}" for flag, value in (("-F", route.config_file), ("-J", earlier)) if value]
    target = f"[{route.get('hostname')}]:{route.get('port')}"
    return shlex.join(["ssh", *options, "-W", target, f"ssh://{last.removeprefix('ssh://')}"])


def use_sockets() -> None:
    """paramiko's ProxyCommand hides the command's errors, and spins when the command has ended."""
    vars(client)["ProxyCommand"] = _socket_to


def _socket_to(line: str) -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.setblocking(True)
        subprocess.Popen(shlex.split(line), stdin=theirs.fileno(), stdout=theirs.fileno())
    return ours
