import re
from collections.abc import Iterator
from ipaddress import ip_address
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from sparkfleet.site import recipes
from sparkfleet.site.settings.fields import (
    Count,
    FromEnvironment,
    Number,
    Pem,
    Port,
    Seconds,
    Secret,
    Section,
    Text,
    Variables,
    like,
    lower,
)

KEY_VARIABLE = "SPARKFLEET_API_KEY"
_MOST_KEYS = 200


def _number_as_text(value: object) -> object:
    """Whole numbers only: YAML has already turned 1.10 into 1.1."""
    return str(value) if type(value) is int else value


def _stages(value: object) -> object:
    """An INI inventory, or quotes, make text of a number."""
    word = lower(str(value))
    if word == "auto":
        return word
    if not re.fullmatch("[1-8]", str(word)):
        raise ValueError(f"expected auto or a number from 1 to 8, found {value!r:.60}")
    return int(str(word))


def _argument(text: str) -> str:
    # JSON and chat templates run over several lines.
    if re.search(r"[\x00-\x08\x0b-\x1f\x7f]", text):
        raise ValueError("holds a control character. Take it out")
    return text


def _address(text: str) -> str:
    try:
        return str(ip_address("127.0.0.1" if text.lower() == "localhost" else text))
    except ValueError:
        raise ValueError(f"expected an IP address, such as 0.0.0.0 for all, found {text!r:.60}") from None


def _distinct_keys(keys: dict[str, SecretStr]) -> dict[str, SecretStr]:
    if len(keys) > _MOST_KEYS:
        raise ValueError(f"has over {_MOST_KEYS} keys. For more, put a gateway in front")
    names: dict[SecretStr, str] = {}
    for name, key in keys.items():
        if not key:
            raise ValueError(f"the key {name} is empty. Give it a value, or take it out to withdraw it")
        if key in names:
            raise ValueError(
                f"{names[key]} and {name} are the same key, so neither could be withdrawn. Give each its own"
            )
        names[key] = name
    return keys


def _blank_as_empty(value: object) -> object:
    return "" if value is None else value


_KeyName = Annotated[str, like(r"\w[\w.@-]{0,62}", "a name of letters, digits and . _ - @, such as laptop")]
_Keys = dict[_KeyName, Annotated[Secret, BeforeValidator(_blank_as_empty)]]
Argument = Annotated[str, BeforeValidator(_number_as_text), AfterValidator(_argument)]
Backend = Literal["auto", "fused", "exllamav3", "linear", "reference"]


class ServingSettings(Section):
    """Serving"""

    served_name: Text | None = None
    """The model's name in API requests. By default its family's, such as `glm-5.3-flash`, and else the name
    of its folder or its `ORG/NAME`."""

    api_host: Annotated[Text, AfterValidator(_address)] = "127.0.0.1"
    """The address that rank 0 listens on. Any but loopback needs [a key](api.md#keys)."""

    api_port: Port = 8000
    """The API's port."""

    api_key: Annotated[Secret | None, FromEnvironment(KEY_VARIABLE)] = None
    """The key that requests must carry. Keep it in the vault."""

    api_keys: Annotated[_Keys, AfterValidator(_distinct_keys)] = Field(default={})
    """More keys, by name, so that one [can be withdrawn](api.md#keys). Keep them in the vault."""

    tls_certificate: Pem = None
    """The certificate with which the API [speaks TLS](api.md#tls), followed by its chain: a PEM file on the
    controller, or its text."""

    tls_key: Pem = None
    """That certificate's private key, without a passphrase: a PEM file, which may be in the vault, or its
    text from the vault."""

    master_port: Port = 29501
    """The port on rank 0 at which the ranks meet."""

    watch_port: Port = 29510
    """The port on which the nodes' watchdogs talk to each other."""

    pipeline_stages: Annotated[Literal["auto"] | int, BeforeValidator(_stages)] = "auto"
    """Into how many stages the layers are cut, each on an equal number of hosts. `auto` is the fewest that
    [the model allows](clusters.md#parallelism), and `1` is tensor parallelism alone."""

    engine_args: Annotated[tuple[Argument, ...], BeforeValidator(recipes.split)] = ()
    """More arguments for `vllm serve`, after the stack's: a list, or a command
    [as recipes print it](flags.md)."""

    engine_env: Variables = Field(default={})
    """More environment variables for the engine, over the stack's."""

    backend: Annotated[Backend, BeforeValidator(lower)] = "auto"
    """The expert kernels: `auto`, `fused`, `exllamav3`, `linear` or `reference`."""

    start_timeout: Annotated[Seconds, Field(gt=0)] = 3600
    """Seconds that the engine may take to give its first completion."""

    drain_timeout: Seconds = 120
    """Seconds that running requests may take to finish before a switch."""

    hang_timeout: Annotated[Seconds, Field(gt=0)] = 60
    """Seconds within which the cluster notices a dead or hung rank."""

    max_restarts: Count = 3
    """Failed restarts in a row after which the cluster stays down."""

    logprob_tolerance: Number | None = None
    """How far a new release's logprobs may be from the old one's, on the same model. By default it follows
    from [the old release's own noise](proof.md#logprobs)."""

    def conflicts(self) -> Iterator[str]:
        if not (self.api_key or self.api_keys) and not ip_address(self.api_host).is_loopback:
            yield (
                f"sparkfleet_api_host {self.api_host} opens the API to the network, which needs a key. "
                "Put sparkfleet_api_key or sparkfleet_api_keys in the vault, or set SPARKFLEET_API_KEY."
            )
        if len({self.api_port, self.master_port, self.watch_port}) < 3:
            yield "sparkfleet_api_port, sparkfleet_master_port and sparkfleet_watch_port must all differ."
