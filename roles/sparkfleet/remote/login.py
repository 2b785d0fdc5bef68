"""Opens the agent's channel to a pyinfra host."""

from collections.abc import Callable

from pydantic import SecretStr
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.host import Host
from pyinfra.api.state import State

from sparkfleet.remote.channel import Channel, Unreachable
from sparkfleet.site import secrets


def open_channel(state: State, host: Host, progress: Callable[[str], None], anew: bool) -> Channel:
    if anew:
        try:
            host.disconnect()
            host.connect(show_errors=False, raise_exceptions=True)
        except (PyinfraError, OSError, EOFError) as error:
            raise Unreachable(str(error)) from None
    client = getattr(host.connector, "client", None)
    if not (client and (transport := client.get_transport())):
        raise Unreachable("not an SSH host. List it by name or address, even if it is this machine.")
    password = (
        host.data.get("become_password") or host.data.get("_sudo_password") or state.config.SUDO_PASSWORD
    )
    if isinstance(password, SecretStr):
        password = password.get_secret_value()
    secrets.hide(password or "")
    return Channel(transport, password or None, progress)
