"""When a release may do without exllamav3's extension, which is only the fallback of our own kernel."""

from collections.abc import Iterable

from sparkfleet.remote.node import Node

RETRY = "To try again, deploy with `--data sparkfleet_exllamav3_retry=true`."
LEFT_OUT = f"exllamav3's extension did not compile, so the `fused` kernel has no fallback. {RETRY}"
_BACKENDS = ("exllamav3", "linear")  # that need it


def asking_backend(nodes: Iterable[Node]) -> str | None:
    """The backend that the settings ask for, if it needs the extension."""
    return next((node.settings.backend for node in nodes if node.settings.backend in _BACKENDS), None)


def is_asked_for(nodes: list[Node]) -> bool:
    return bool(asking_backend(nodes)) or any(node.settings.exllamav3_retry for node in nodes)
