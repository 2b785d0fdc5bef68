"""The secrets that this run has met. Whatever reads one says so here, and whatever prints asks here."""

import re
from collections.abc import Callable, Mapping, Sequence

from sparkfleet.site import engine_flags
from sparkfleet_runtime.node import masking

_known: set[str] = set()
_words: set[str] = set()  # Those that are masked where they stand alone, however short or common.
# A shorter one is in every address and count.
_SHORTEST_WORD = 3
# These lines are in any certificate and in many a script, and must not make secrets of all those.
_FRAME = re.compile(r"-----(BEGIN|END) CERTIFICATE-----|#!/.*|set -[a-z]+( pipefail)?|exit \d+|fi|done|else")


def hide(*secrets: str) -> None:
    """A program may repeat only a part of a secret: one line of it, or a URL's password."""
    for secret in secrets:
        lines = [line.strip() for line in secret.removeprefix("\ufeff").splitlines()]
        _known.update(line for line in lines if len(lines) == 1 or not _FRAME.fullmatch(line))
        _known.update(masking.in_urls(secret))
    _known.discard("")


def hide_everywhere(secret: str) -> None:
    """For one that an owner's own step has taken out, and may have put into any command or argument."""
    for spelling in _escaped(secret):
        # pyinfra quotes a whole command once more.
        hide(spelling, spelling.replace("'", "'\"'\"'"))
    word = secret.strip()
    if len(word) >= _SHORTEST_WORD and masking.without(word, [word]) == word:
        _words.add(word)


def _escaped(secret: str) -> set[str]:
    """As it is, and as `files.line` and `files.replace` write it for grep and sed."""
    pattern = re.sub(r"[.\\+*?\[^\]$(){}-]", r"\\\g<0>", secret)
    found = {secret, pattern}
    found |= {text.replace("/", r"\/") for text in found}
    found |= {text.replace("&", r"\&") for text in found}
    return found | {text.replace('"', r"\"") for text in found}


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
    return _without_words(masking.masked(text, _known))


def without_known(text: str) -> str:
    """Masks the known secrets and leaves URLs alone, for text that must stay exact, such as a patch."""
    return _without_words(masking.without(text, _known))


def _without_words(text: str) -> str:
    for word in _words:
        # A colour's code ends in a digit and an m.
        alone = rf"(?:(?<![^\W_])|(?<=\dm)){re.escape(word)}(?![^\W_])"
        text = re.sub(alone, masking.MASK, text)
    return text


def in_json(value: object, mask: Callable[[str], str]) -> object:
    """Masks text by text, since masking the JSON itself could break it."""
    if isinstance(value, dict):
        return {key: in_json(item, mask) for key, item in value.items()}
    if isinstance(value, list):
        return [in_json(item, mask) for item in value]
    return mask(value) if isinstance(value, str) else value
