"""The secrets that this run has met. Whatever reads one says so here, and whatever prints asks here."""

from collections.abc import Mapping, Sequence

from sparkfleet.site import engine_flags
from sparkfleet_runtime.node import masking

_known: set[str] = set()


def hide(*secrets: str) -> None:
    """A program may repeat only a part of a secret: one line of it, or a URL's password."""
    for secret in secrets:
        _known.update(line.strip() for line in secret.removeprefix("\ufeff").splitlines())
        _known.update(masking.in_urls(secret))
    _known.discard("")


def hide_in_launch(arguments: Sequence[str], variables: Mapping[str, str]) -> None:
    hide(*engine_flags.secret_values(arguments))
    hide(*masking.in_urls(" ".join(arguments)))
    hide(*masking.in_variables(variables))


def is_known(value: str) -> bool:
    """Whether the whole value is a secret, even one that is too short to be masked within a text."""
    return value.strip() in _known


def holds_any(value: str) -> bool:
    return is_known(value) or masked(value) != value


def masked(text: str) -> str:
    """For messages and logs: without the known secrets, and without any URL's login and query."""
    return masking.masked(text, _known)


def without_known(text: str) -> str:
    """Masks the known secrets and leaves URLs alone, for text that must stay exact, such as a patch."""
    return masking.without(text, _known)
