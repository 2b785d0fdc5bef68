import os
from collections.abc import Iterator
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator

from sparkfleet.site.settings.fields import PER_HOST, Section, Text, like, lower
from sparkfleet_runtime.node import masking


def _wheel(text: str) -> str:
    # urlsplit misses a password that holds a slash.
    if masking.has_login(text):
        raise ValueError("holds credentials. Download the wheel, and name that file")
    try:
        url = urlsplit(text)
        _ = url.port  # Reading it checks it.
    except ValueError:
        raise ValueError("is no valid URL. Check its host and its port") from None
    if not url.path.endswith(".whl"):
        raise ValueError("expected the path or the URL of a .whl file")
    return text if url.scheme else os.path.abspath(os.path.expanduser(text))


_Sha256 = Annotated[Text, BeforeValidator(lower), like("[0-9a-f]{64}", "a sha256 of 64 hex digits")]


class FusionSettings(Section):
    """ARM fusions"""

    fusions: Annotated[bool | None, PER_HOST] = None
    """Whether the host gets [FlagGems' fusions](fusions.md), for side models on its CPU. By default, aarch64
    hosts do."""

    fusions_stack: Text = "fusions"
    """The stack of the fusions' environment: a name or a path, as for `sparkfleet_stack`."""

    fusions_triton_wheel: Annotated[Text, AfterValidator(_wheel)] | None = None
    """A CPU build of Triton to use instead of compiling one: a file on the controller, or a URL."""

    fusions_triton_sha256: _Sha256 | None = None
    """That wheel's hash."""

    fusions_retry: Annotated[bool, PER_HOST] = False
    """Build what failed, and verify again, although nothing has changed. For one run:
    `--data sparkfleet_fusions_retry=true`."""

    def conflicts(self) -> Iterator[str]:
        if self.fusions_triton_wheel and not self.fusions_triton_sha256:
            yield "sparkfleet_fusions_triton_sha256: the wheel needs one. Take it from `sha256sum`."
        if self.fusions_triton_sha256 and not self.fusions_triton_wheel:
            yield "sparkfleet_fusions_triton_wheel: only its hash is set. Name the wheel, or drop the hash."
