"""A `vllm serve` command as recipes print it, taken apart as a shell would."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from sparkfleet.site import engine_flags

_MOST_CHARACTERS = 100_000  # Linux starts no program with an argument over 128 KiB.
_PIECE = re.compile(
    r"""
      (?P<gap>  \\[ \t]*(?:\n|\Z)           # a line that goes on
              | (?<!\S)\\(?=\s) | \\(?=\s+--)  # the same before a comment, or once YAML has folded the lines
              | \xa0 )                      # what web pages indent with
    | (?P<comment> (?<!\S)\#[^\n]* )
    | (?P<aside> `\#[^`\n]*` )              # the one comment that a shell allows before a backslash
    | (?P<double> "(?:[^"\\]|\\.)*" )
    | '[^']*'
    | \\.
    """,
    re.VERBOSE | re.DOTALL,
)
_PROGRAM = re.compile(r"(\S*/)?(vllm serve|python[\d.]* -m vllm\.entrypoints\.\S*(api_server|entry))")


@dataclass(frozen=True)
class Command:
    strays: list[str]  # what comes before the flags, and is neither the program nor its model
    model: str | None
    args: list[str]


def split(value: object) -> object:
    """For pydantic: text becomes its words, and anything else is left to the field's type."""
    if not isinstance(value, str):
        return value
    if len(value) > _MOST_CHARACTERS:
        raise ValueError(
            f"is over {_MOST_CHARACTERS:,} characters long. Put long values in files on the nodes"
        )
    text = value.removeprefix("\ufeff").replace("\r\n", "\n").strip()
    try:
        words = shlex.split(_PIECE.sub(_plain, text))
    except ValueError:
        raise ValueError("has a quote that is not closed") from None
    if "\n" not in text and _hides_a_flag(text):
        raise ValueError(
            "is one line, in which a # comment hides the flags after it. "
            "Take the comment out, or keep the lines apart with `|` in place of YAML's `>`"
        )
    return words


def command(words: Sequence[str]) -> Command:
    """Parts the program and its model from the flags."""
    rest = list(words)
    program = next((size for size in (2, 3) if _PROGRAM.fullmatch(" ".join(rest[:size]))), 0)
    del rest[:program]
    before = []
    while rest and not engine_flags.is_flag(rest[0]):
        before.append(rest.pop(0))
    model = before.pop(0) if program and before else None
    args = []
    for flag in engine_flags.parse(rest):
        if flag.name == "--model" and len(flag.values) == 1:
            model = flag.value
        else:
            args += flag.words
    return Command(before, model, args)


def _plain(piece: re.Match[str]) -> str:
    if piece["double"]:
        return piece[0].replace("\\\n", "")  # A shell joins these lines, and shlex does not.
    return " " if piece.lastgroup else piece[0]


def _hides_a_flag(text: str) -> bool:
    return any(re.search(r"\s--\w", piece["comment"] or "") for piece in _PIECE.finditer(text))
