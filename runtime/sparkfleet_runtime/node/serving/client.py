"""Requests to a running `vllm serve`, with whatever goes wrong as a `SparkfleetError`."""

import json
import math
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any

from sparkfleet_runtime.errors import SparkfleetError

GREEDY = {"temperature": 0, "ignore_eos": True}
# JSON has no infinity, so vLLM sends this in its place.
_LOGPROB_FLOOR = -9999.0


class NoAnswer(SparkfleetError):
    """The server does not listen, or it hung up or fell silent."""


@dataclass(frozen=True)
class Server:
    host: str
    port: int
    model: str  # the served name
    key: str | None = field(default=None, repr=False)
    tls: bool = False

    @property
    def url(self) -> str:
        return base_url(self.host, self.port, self.tls)

    @contextmanager
    def request(self, path: str, timeout: float | None, body: object = None) -> Iterator[HTTPResponse]:
        """Also covers the caller's reading of the response."""
        headers = {"Content-Type": b"application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}".encode()
        try:
            with closing(self._connection(timeout)) as connection:
                data = None if body is None else json.dumps(body).encode()
                connection.request("POST" if data else "GET", path, data, headers)
                response = connection.getresponse()
                if response.status != 200:
                    detail = response.read(300).decode(errors="replace")
                    raise SparkfleetError(f"{path} answered {response.status}: {detail}")
                yield response
        except (OSError, HTTPException) as error:
            raise NoAnswer(f"{path} did not answer: {error}") from None
        except (ValueError, LookupError, TypeError) as error:
            raise SparkfleetError(f"{path} gave an answer of an unknown form ({error!r})") from None

    def completions(self, timeout: float | None, **fields: object) -> list[dict[str, Any]]:
        """The greedy choices, one for each prompt."""
        body = {"model": self.model, **GREEDY, **fields}
        with self.request("/v1/completions", timeout, body) as response:
            reply = json.load(response)
            # Not the text: a token may decode to none.
            if reply["usage"]["completion_tokens"] < 1:
                raise SparkfleetError("a completion came back with no tokens")
            choices: list[dict[str, Any]] = reply["choices"]
        return choices

    def context(self, timeout: float | None) -> int:
        """The most tokens that a prompt and its reply may have together."""
        with self.request("/v1/models", timeout) as response:
            return int(json.load(response)["data"][0]["max_model_len"])

    def metrics(self, timeout: float | None, names: tuple[str, ...]) -> list[str]:
        """The lines of /metrics that start with one of the names."""
        with self.request("/metrics", timeout) as response:
            lines = response.read().decode().splitlines()
        return [line for line in lines if line.startswith(names)]

    def _connection(self, timeout: float | None) -> HTTPConnection:
        if self.tls:
            return HTTPSConnection(self.host, self.port, timeout=timeout, context=own_context())
        return HTTPConnection(self.host, self.port, timeout)


def base_url(host: str, port: int, tls: bool) -> str:
    scheme = "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def own_context() -> ssl.SSLContext:
    """For a node that asks its own engine, and so takes any certificate.

    The certificate has the name that clients use, and its expiry must not make the watchdog restart ranks.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def is_finite(logprob: object) -> bool:
    return isinstance(logprob, int | float) and math.isfinite(logprob) and logprob > _LOGPROB_FLOOR
