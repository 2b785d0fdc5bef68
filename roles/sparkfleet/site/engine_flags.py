"""A command line of `vllm serve`, read as vLLM reads it.

Short forms and abbreviations are those of the release in vllm_flags.txt. Any other flag, such as a fork's,
keeps the name that it was given.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

TABLE = Path(__file__).with_name("vllm_flags.txt")

# The key after a dot sets one field of a JSON option, as in --speculative-config.method.
_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(\.(?P<key>[^=\s]*))?([=\s](?P<value>.*))?", re.DOTALL)
_ATTACHED = re.compile(r"(?P<name>-[nqrO])=?(?P<value>.+)", re.DOTALL)
_SECRET_NAME = r"(?:(?:api|access|admin|auth|hf)[-_]?(?:key|token)s?|secret|password)(?![a-z])"
_SECRET_FIELD = re.compile(rf'{_SECRET_NAME}\w{{0,40}}"\s*:\s*"([^"]+)"', re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s@\"]{1,999})@")


@dataclass(frozen=True)
class KnownFlags:
    version: str  # of vLLM
    names: dict[str, str]  # the full name, by each spelling
    counts: dict[str, str]  # how many values, by full name and in argparse's terms: 0, 1, ? or +


@dataclass
class Flag:
    name: str  # in full, unless that is unknown or in doubt
    key: str | None
    values: list[str]
    words: list[str]  # as they were given, with all values

    @property
    def value(self) -> str | None:
        return self.values[0] if self.values else None


@cache
def known() -> KnownFlags:
    lines = TABLE.read_text(encoding="utf-8").splitlines()
    version, *rows = (line for line in lines if not line.startswith("#"))
    names, counts = {}, {}
    for row in rows:
        count, name, *others = row.split()
        counts[name] = count
        names.update(dict.fromkeys([name, *others], name))
    names["-O"] = "--optimization-level"  # vLLM rewrites this one before it parses.
    return KnownFlags(version, names, counts)


def meanings(spelling: str) -> list[str]:
    """The full names that a spelling may stand for. vLLM takes it if there is just one."""
    names = known().names
    if spelling in names:
        return [names[spelling]]
    return sorted({name for other, name in names.items() if other.startswith(spelling)})


def parse(words: Sequence[str]) -> list[Flag]:
    """Words before the first flag are left out."""
    flags: list[Flag] = []
    for word in words:
        if flags and _is_value(word, flags[-1]):
            flags[-1].words.append(word)
            flags[-1].values.append(word)
        elif is_flag(word):
            flags.append(_flag(word))
    return flags


def is_flag(word: str) -> bool:
    return bool(_FLAG.fullmatch(word) or _ATTACHED.fullmatch(word))


def last_value(words: Sequence[str], name: str) -> str | None:
    """Returns a flag's value. If it is given twice, the later one counts, as in vLLM."""
    values = [flag.value for flag in parse(words) if flag.name == name and flag.key is None]
    return values[-1] if values else None


def last_size(words: Sequence[str], name: str) -> int | None:
    """Reads a number as vLLM does: 1k is 1000 and 1K is 1024. What it would refuse is left to it."""
    digits = (last_value(words, name) or "").strip().replace("_", "")
    if not (found := re.fullmatch(r"\+?(\d{1,15}(?:\.\d+)?)([kmgt]?)", digits, re.IGNORECASE)):
        return None
    power = " kmgt".index(found[2].lower() or " ")
    return int(float(found[1]) * (1024 if found[2].isupper() else 1000) ** power)


def last_fraction(words: Sequence[str], name: str) -> float | None:
    try:
        fraction = float(last_value(words, name) or "")
    except ValueError:
        return None
    return fraction if 0 < fraction <= 1 else None


def dotted(words: Sequence[str], name: str) -> list[Flag]:
    """The flags that each set one field of a JSON option."""
    return [flag for flag in parse(words) if flag.name == name and flag.key is not None]


def fields(words: Sequence[str], name: str) -> dict[str, Any] | None:
    """Reads a JSON option. As in vLLM, dotted keys replace a whole object. None if it is no object."""
    if flags := dotted(words, name):
        return {str(flag.key): flag.value for flag in flags}
    try:
        found = json.loads(last_value(words, name) or "{}")
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def without(words: Sequence[str], names: Collection[str]) -> list[str]:
    return [word for flag in parse(words) if flag.name not in names for word in flag.words]


def with_values(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Gives those of the flags that are there a new value, in their places."""
    changed = []
    for flag in parse(words):
        changed += [flag.name, values[flag.name]] if flag.name in values else flag.words
    return changed


def is_on(words: Sequence[str], name: str) -> bool:
    """Whether a switch is given, and no later `--no-` form takes it back."""
    opposite = name.replace("--", "--no-", 1)
    given = [flag.name for flag in parse(words) if flag.name in (name, opposite)]
    return given[-1:] == [name]


def secret_values(words: Sequence[str]) -> list[str]:
    """The keys, tokens and passwords among the words, also inside JSON and URLs."""
    secrets = []
    for flag in parse(words):
        if _names_a_secret(flag):
            secrets += flag.values
        for value in flag.values:
            secrets += _SECRET_FIELD.findall(value)
            secrets += _URL_PASSWORD.findall(value)
    return [secret for secret in secrets if secret]


def _flag(word: str) -> Flag:
    found = _ATTACHED.fullmatch(word) or _FLAG.fullmatch(word)
    assert found
    spelling = found["name"].replace("_", "-")
    candidates = meanings(spelling)
    name = candidates[0] if len(candidates) == 1 else spelling
    values = [] if found["value"] is None else [found["value"]]
    return Flag(name, found.groupdict().get("key"), values, [word])


def _is_value(word: str, flag: Flag) -> bool:
    if not is_flag(word):
        return True
    if flag.values:
        return False
    # vLLM gives a dotted key whatever follows. A secret that starts with a dash must not be shown as a flag.
    return flag.key is not None or (_names_a_secret(flag) and not word.startswith("--"))


def _names_a_secret(flag: Flag) -> bool:
    names = [flag.name, flag.key or "", *meanings(flag.name)]
    return any(re.search(_SECRET_NAME, name, re.IGNORECASE) for name in names)
