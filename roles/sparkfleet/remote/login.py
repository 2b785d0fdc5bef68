"""Opens the agent's channel to a pyinfra host."""

import os
import pwd
import shlex
import sys
from collections.abc import Callable

from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.host import Host
from pyinfra.api.state import State
from pyinfra.connectors.local import LocalConnector

from sparkfleet.remote.channel import AGENT, Channel, Unreachable
from sparkfleet.site import secrets
from sparkfleet.ssh.connector import OpenSSHConnector, ParamikoConnector
from sparkfleet.ssh.target import revealed
from sparkfleet_runtime.node.process import SYSTEM_PATH


def open_channel(state: State, host: Host, progress: Callable[[str], None], anew: bool) -> Channel:
    password = revealed(
        host.data.get("become_password") or host.data.get("_sudo_password") or state.config.SUDO_PASSWORD
    )
    secrets.hide(password or "")
    if isinstance(host.connector, LocalConnector):
        return Channel(_local_command(), password, progress, hang_up=lambda: None)
    try:
        master = _connector(state, host, anew).master
    except (PyinfraError, OSError) as error:
        raise Unreachable(str(error)) from None
    command = [*master.client(), "-T", "node", shlex.join(AGENT)]
    return Channel(command, password, progress, hang_up=master.close)


def _connector(state: State, host: Host, anew: bool) -> OpenSSHConnector:
    connector = host.connector
    if not isinstance(connector, OpenSSHConnector):
        return _replace_paramiko(state, host)
    if anew:
        host.disconnect()
        host.connect(show_errors=False, raise_exceptions=True)
    return connector


def _replace_paramiko(state: State, host: Host) -> OpenSSHConnector:
    """If the inventory lacks `take_over()`, pyinfra has logged in its own way before our code runs."""
    theirs = host.connector
    if not isinstance(theirs, ParamikoConnector):
        raise Unreachable("neither an SSH host nor @local. List it by name or address.")
    ours: OpenSSHConnector = OpenSSHConnector(state, host)
    ours.connect()
    host.connector = ours
    if theirs.client:
        theirs.client.close()
    return ours


def _local_command() -> list[str]:
    """With the environment of a login, since the controller's holds its tokens and its own Python."""
    if sys.platform != "linux":
        raise Unreachable(
            "its connection is local, but this machine does not run Linux. Give the Spark's address instead."
        )
    user = pwd.getpwuid(os.getuid())
    variables = [f"PATH={SYSTEM_PATH}", f"HOME={user.pw_dir}", f"USER={user.pw_name}"]
    # If the operator has come to this Spark by SSH, the fabric must not take that address away.
    variables.append(f"SSH_CONNECTION={os.environ.get('SSH_CONNECTION', '')}")
    # Without the terminal, sudo cannot take it over.
    return ["setsid", "--wait", "env", "-i", "--chdir=/", *variables, *AGENT]
