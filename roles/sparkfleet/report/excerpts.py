"""The part of a log that a report has room for."""

import re

from sparkfleet.report.prompts import without_requests
from sparkfleet.report.scrubber import Scrubber
from sparkfleet_runtime.node.serving.units import SERVE

_LAST_LINES = 80
_EARLIER_LINES = 15
LONGEST_LINE = 400
_TROUBLE = re.compile(
    r"\w(Error|Exception): |NCCL WARN|\berror: |Xid|NVRM|mlx5.*(Link|firmware|err|fail)|[Oo]ut of memory"
    r"|oom-kill|gwdt|watchdog:|Kernel panic|blocked for more than"
)
# The watchdog asks every few seconds, which would leave room for nothing else.
_POLL = re.compile(r'"GET /(metrics|health) HTTP/1\.\d" 200')
_TIME_AND_PROCESS = re.compile(r"^\S+ \S+: |pid=\d+|\d\d:\d\d:\d\d")


def excerpt(name: str, lines: list[str], scrubber: Scrubber) -> list[str]:
    """Its last lines, after earlier ones that tell of trouble, since a shutdown buries its cause."""
    if name == SERVE:
        lines = [line for line in without_requests(lines) if not _POLL.search(line)]
    earlier = {}
    for line in lines[:-_LAST_LINES]:
        if _TROUBLE.search(line):
            earlier[_TIME_AND_PROCESS.sub("", line)] = line
    troubles = list(earlier.values())
    # The first are the likeliest cause of a failed build, and the last those of the latest crash.
    if len(troubles) > _EARLIER_LINES:
        troubles[_EARLIER_LINES // 3 : -2 * _EARLIER_LINES // 3] = []
    gap = ["..."] if len(lines) > _LAST_LINES else []
    # It is cut only now, since a piece of a secret would not be recognised.
    return [scrubber.text(line)[:LONGEST_LINE] for line in (*troubles, *gap, *lines[-_LAST_LINES:])]
