from collections.abc import Iterator
from ipaddress import ip_address
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from sparkfleet.site.settings.fields import (
    Count,
    FromEnvironment,
    Number,
    Port,
    Seconds,
    Secret,
    Section,
    Text,
    Variables,
    Words,
    lower,
)

# Flags and variables that the launch sets, each with the setting that governs it, if one does.
_OWN_FLAGS = {
    "--api-key": "api_key",
    "--host": "api_host",
    "--port": "api_port",
    "--served-model-name": "served_name",
    "--master-port": "master_port",
    "--model": "model",
    "--node-rank": "rank",
    "-r": "rank",
    **dict.fromkeys(("--tensor-parallel-size", "-tp", "--nnodes", "-n", "--master-addr", "--headless"), ""),
    **dict.fromkeys(("--quantization", "-q", "--load-format"), ""),
}
_HARMFUL_FLAGS = {
    "--disable-log-stats": "the watchdog tells a long request from a hang by those statistics",
    "--api-server-count": "a switch waits for the requests of one server",
    "--hf-token": "it would show in the process list, and the engine downloads nothing",
    "--grpc": "that server would not ask for the API key",
    "--uds": "the watchdog asks over TCP",
    "--ssl-keyfile": "the watchdog asks in plain HTTP; put a proxy in front for TLS",
}
_OWN_VARIABLES = {"VLLM_API_KEY": "api_key", "SPARKFLEET_BACKEND": "backend"}


def _taken(name: str, setting: str) -> ValueError:
    remedy = f"Use sparkfleet_{setting}" if setting else "Take it out"
    return ValueError(f"sparkfleet sets {name} itself. {remedy}")


def _free_flags(words: tuple[str, ...]) -> tuple[str, ...]:
    for word in words:
        # vLLM takes `_` for `-`, and `--flag=value`.
        flag = word.replace("=", " ").partition(" ")[0].replace("_", "-")
        if flag in _OWN_FLAGS:
            raise _taken(flag, _OWN_FLAGS[flag])
        if flag in _HARMFUL_FLAGS:
            raise ValueError(f"take out {flag}: {_HARMFUL_FLAGS[flag]}")
    return words


def _free_variables(variables: dict[str, str]) -> dict[str, str]:
    for name in variables.keys() & _OWN_VARIABLES.keys():
        raise _taken(name, _OWN_VARIABLES[name])
    if variables.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        raise ValueError("take out VLLM_USE_RUST_FRONTEND: that server would not ask for the API key")
    return variables


def _address(text: str) -> str:
    try:
        return str(ip_address("127.0.0.1" if text.lower() == "localhost" else text))
    except ValueError:
        raise ValueError(f"expected an IP address, such as 0.0.0.0 for all, found {text!r:.60}") from None


Backend = Literal["auto", "fused", "exllamav3", "linear", "reference"]


class ServingSettings(Section):
    """Serving"""

    served_name: Text | None = None
    """The model's name in API requests. By default its family's, such as `glm-5.3-flash`, and else the name
    of its folder or its `ORG/NAME`."""

    api_host: Annotated[Text, AfterValidator(_address)] = "127.0.0.1"
    """The address that rank 0 listens on. Any but loopback needs `sparkfleet_api_key`."""

    api_port: Port = 8000
    """The API's port."""

    api_key: Annotated[Secret | None, FromEnvironment("SPARKFLEET_API_KEY")] = None
    """The key that requests must carry. Keep it in the vault."""

    master_port: Port = 29501
    """The port on rank 0 at which the ranks meet."""

    watch_port: Port = 29510
    """The port on which the nodes' watchdogs talk to each other."""

    engine_args: Annotated[Words, AfterValidator(_free_flags)] = ()
    """More arguments for `vllm serve`, after the stack's: a list, or one string split as a shell would."""

    engine_env: Annotated[Variables, AfterValidator(_free_variables)] = Field(default={})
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

    logprob_tolerance: Number = 0.5
    """How far a new release's logprobs may be from the old one's, on the same model."""

    def conflicts(self) -> Iterator[str]:
        if not self.api_key and not ip_address(self.api_host).is_loopback:
            yield (
                f"sparkfleet_api_host {self.api_host} opens the API to the network, which needs a key. "
                "Put sparkfleet_api_key in the vault, or set SPARKFLEET_API_KEY."
            )
        if len({self.api_port, self.master_port, self.watch_port}) < 3:
            yield "sparkfleet_api_port, sparkfleet_master_port and sparkfleet_watch_port must all differ."
