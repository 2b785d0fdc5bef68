import re
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from sparkfleet.site.settings.fields import Count, Section, Text

MOST_LINES = 100_000

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
_SPAN = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([a-z]+) ?")
_EXPECTED = "expected a time such as 10m, 2h, 14:00, yesterday or '2026-12-30 14:00'"


def moment(text: str, now: datetime) -> float:
    """The time that a person means, in seconds since 1970. `now` is naive, and so in the local zone."""
    words = " ".join(text.lower().split())
    if words == "now":
        return now.timestamp()
    if (seconds := _seconds(words.removeprefix("-").removesuffix(" ago"))) is not None:
        return max(0, now.timestamp() - seconds)
    try:
        found = _date_and_time(words, now).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f"{_EXPECTED}, found {text!r:.60}") from None
    if found > now.timestamp():
        raise ValueError(f"lies in the future, since it is {now:%Y-%m-%d %H:%M} here. Give an earlier time")
    return found


def _seconds(words: str) -> float | None:
    spans = _SPAN.findall(words)
    if not spans or _SPAN.sub("", words) or any(unit not in _UNITS for _, unit in spans):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in spans)


def _date_and_time(words: str, now: datetime) -> datetime:
    words = re.sub(r"(^| )(\d:)", r"\g<1>0\2", words)
    if re.match(r"\d\d:", words):
        # After midnight, 23:00 means last night.
        today = datetime.fromisoformat(f"{now.date()} {words.upper()}")
        return today if today.timestamp() <= now.timestamp() else today - timedelta(days=1)
    words = words.replace("today", str(now.date()))
    words = words.replace("yesterday", str(now.date() - timedelta(days=1)))
    return datetime.fromisoformat(words.upper())


def _as_typed(value: object) -> object:
    """--data takes 10 for a number, and YAML takes 2026-12-30 for a date."""
    return str(value) if isinstance(value, int | float | date) else value


def _is_a_time(text: str) -> str:
    moment(text, datetime.now())
    return text


class LogSettings(Section):
    """Logs"""

    logs_follow: bool = False
    """For [`logs.py`](logs.md), with `--data`: go on printing new lines until Ctrl-C."""

    logs_since: Annotated[Text, BeforeValidator(_as_typed), AfterValidator(_is_a_time)] | None = None
    """For `logs.py`: begin at this time, in the controller's zone: `10m`, `2h`, `14:00`, `yesterday` or
    `2026-12-30 14:00`."""

    logs_failure: bool = False
    """For `logs.py`: show the last failure, with its first cause on top."""

    logs_lines: Annotated[Count, Field(le=MOST_LINES)] | None = None
    """For `logs.py`: the most lines of each rank and each watchdog, up to 100,000. By default 20, or 10,000
    since a time. For a failure, the lines before and after its cause."""

    def conflicts(self) -> Iterator[str]:
        if self.logs_follow and self.logs_failure:
            yield "sparkfleet_logs_follow: a failure that is past cannot be followed. Set one of the two."
