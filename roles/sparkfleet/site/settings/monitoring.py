import re
from collections.abc import Iterator, Mapping
from ipaddress import ip_address
from typing import Annotated

from pydantic import AfterValidator, SecretStr

from sparkfleet.site.settings.fields import PER_HOST, Port, Secret, Section, Text
from sparkfleet.site.wording import PREFIX

_LONGEST_COMMAND = 16384
_OTHER_PORTS = ("api_port", "master_port", "watch_port", "sync_port")


def _listening_address(text: str) -> str:
    try:
        return str(ip_address("127.0.0.1" if text.lower() == "localhost" else text))
    except ValueError:
        raise ValueError(f"expected one of the host's IP addresses, or 0.0.0.0, found {text!r:.60}") from None


def _shell_text(value: SecretStr) -> SecretStr:
    """A value from the vault or from a file brings that file's BOM and its line ends."""
    text = value.get_secret_value().removeprefix("\ufeff").replace("\r\n", "\n").strip()
    if re.search(r"[\x00-\x08\x0b-\x1f\x7f]", text):
        raise ValueError("holds a control character. Take it out")
    if len(text) > _LONGEST_COMMAND:
        raise ValueError(f"is over {_LONGEST_COMMAND} characters. Put a script on the hosts, and name that")
    return SecretStr(text)


def _holds(value: object, secret: SecretStr) -> bool:
    if isinstance(value, Mapping):
        return secret in value.values()
    return secret in value if isinstance(value, tuple) else value == secret


class MonitoringSettings(Section):
    """Metrics and notices"""

    metrics_key: Secret | None = None
    """With it, each node offers [Prometheus metrics](watching.md#metrics) to those who send this key, which
    opens nothing else. Keep it in the vault."""

    metrics_host: Annotated[Text, AfterValidator(_listening_address), PER_HOST] = "0.0.0.0"
    """The address on which the node offers them."""

    metrics_port: Port = 29511
    """Their port."""

    notify_command: Annotated[SecretStr, AfterValidator(_shell_text)] | None = None
    """Text for bash, which a node runs [when the cluster goes down or comes back](watching.md#a-command).
    It is treated as a secret."""

    def conflicts(self) -> Iterator[str]:
        if not self.metrics_key:
            return
        for name, value in self:
            if name != "metrics_key" and _holds(value, self.metrics_key):
                yield (
                    f"{PREFIX}metrics_key is also in {PREFIX}{name}, and must open nothing but the metrics. "
                    "Make another, as with `openssl rand -hex 32`."
                )
            elif name in _OTHER_PORTS and value == self.metrics_port:
                yield f"{PREFIX}metrics_port and {PREFIX}{name} are both {value}. Change one of them."
