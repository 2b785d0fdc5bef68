"""A command line of `vllm serve`, read as vLLM reads it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# The key after a dot sets one field of a JSON option, as in --speculative-config.method.
_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(\.(?P<key>[^=\s]+))?([=\s](?P<value>.*))?", re.DOTALL)


@dataclass
class Flag:
    name: str  # with `-` for `_`, since vLLM takes either
    key: str | None
    value: str | None  # the first one
    words: list[str]  # as they were given, with all values


def parse(words: Sequence[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        if found := _FLAG.fullmatch(word):
            flags.append(Flag(found["name"].replace("_", "-"), found["key"], found["value"], [word]))
        elif flags:
            flags[-1].words.append(word)
            if flags[-1].value is None:
                flags[-1].value = word
    return flags


def last_value(words: Sequence[str], name: str) -> str | None:
    """Of a flag that is given twice, the later one counts."""
    values = [flag.value for flag in parse(words) if flag.name == name and flag.key is None]
    return values[-1] if values else None
