"""Makes what a program has printed safe to show."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from sparkfleet_runtime.node import disk, masking, state
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import keys, past, units

LONGEST_LINE = 4000
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mKA]")
# The control characters but the tab, and those that break a line or turn the direction of writing.
_CONTROLS = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# A secret of a launch that was undone is gone from the node, but not from its journal.
_NAMED = re.compile(r"""(\b[A-Z][A-Z0-9_]{0,80}=|["'][\w-]{1,80}["']: ?\[?["'])([^\s"']{6,})""")
_BEARER = re.compile(r"(?<=\bBearer )[\w.~+/=-]{6,}")


class Secrets(NamedTuple):
    held: Sequence[str]
    withdrawn: Mapping[str, int] = {}


def secrets_of(layout: Layout) -> Secrets:
    """An engine may print its environment or a request's headers. A damaged state is no obstacle."""
    layout = units.layout_in_use(layout)
    found = list(keys.accepted(layout, disk).values())
    for path in layout.secrets.rglob("*"):
        with suppress(OSError):  # It is a folder, or a deploy has just removed it.
            found += [line.strip() for line in path.read_text(errors="replace").splitlines()]
    for deployment in state.deployments(past.recorded(layout)):
        found += masking.in_variables(deployment["env"])
        found += masking.in_arguments(deployment["args"])
    return Secrets(found, keys.withdrawn(layout))


def lines_of(message: str, secrets: Secrets) -> list[str]:
    """Colours go before the masking and the cut comes after it, since either could split a secret."""
    text = keys.without_withdrawn(_COLOURS.sub("", message), secrets.withdrawn)
    text = masking.masked(text, secrets.held)
    text = _BEARER.sub(masking.MASK, text)
    text = _NAMED.sub(_masked_by_name, text)
    lines = []
    # A progress bar ends each of its states with a carriage return.
    for line in re.split("[\r\n]", text):
        if len(line) > LONGEST_LINE:
            line = f"{line[:LONGEST_LINE]} [{len(line) - LONGEST_LINE} more characters]"
        if line.strip():
            lines.append(_CONTROLS.sub(_spelled_out, line.rstrip()))
    return lines


def _masked_by_name(pair: re.Match[str]) -> str:
    name, value = pair.groups()
    return name + (masking.MASK if masking.is_secret(name, value) else value)


def _spelled_out(control: re.Match[str]) -> str:
    return control[0].encode("unicode_escape").decode()
