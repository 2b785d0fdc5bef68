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
    return _through(jumps, f"[{route.get('hostname')}]:{route.get('port')}", route.config_file)


def _through(jumps: str, target: str, config_file: str | None) -> str:
    """What OpenSSH makes of ProxyJump, but with the config file's name quoted, which it forgets."""
    earlier, _, last = jumps.rpartition(",")
    options = [f"-F{config_file}"] if config_file else []
    if earlier:
        inner = _through(earlier, "\0", config_file).replace("%", "%%").replace("\0", "[%h]:%p")
        options.append(f"-oProxyCommand={inner}")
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
