"""The errors in one node's lines, and which of them can be a first cause."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from sparkfleet.logs.lines import SYSTEMD, Line
from sparkfleet_runtime.wording import grouped

# As in "(Worker_TP1 pid=525) ERROR 01-01 05:15:17 [multiproc_executor.py:1063] ", or torch's "[rank1]: ".
_PREFIX = re.compile(
    r"(\((?P<process>[^()]*?) pid=\d+[^()]*\) ?)?"
    r"(\[rank\d+\]: ?)?"
    r"((?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:.]+ \[[^]]*\] ?)?"
)
_HARMLESS = ("DEBUG", "INFO", "WARNING")
_TRACEBACK = "Traceback (most recent call last):"
_LINKS = ("The above exception was the direct cause", "During handling of the above exception")
_FRAME = re.compile(r'\s+File "(?:.*/(?:site|dist)-packages/)?(.*)", line (\d+)(, in .*)?')
_FATAL = re.compile(
    r"^([\w.]*(Error|Exception)|error|vllm[\w ]*: error): "
    r"|^Fatal Python error|Segfault encountered|^\s*what\(\): |terminated with exception: "
    r"|CUDA error|Assertion `.*` failed|Watchdog caught collective operation timeout"
)
_TELLING = re.compile(r"NCCL WARN |Worker proc .* died unexpectedly")
_OF_SYSTEMD = re.compile(r"code=(killed|dumped)|killed by the OOM killer|systemd-oomd killed|Failed at step ")
# Not the driver's NV_ERR_NO_MEMORY, which healthy Sparks log too.
_OF_THE_KERNEL = re.compile(r"NVRM: Xid |[Oo]ut of memory: Killed process")
_FOLLOW_ON = re.compile(
    r"connection (reset|closed|refused)|closed by (remote )?peer|closed the connection|broken ?pipe"
    r"|remote process exit|ncclRemoteError|got completion (from|with error)|failed to recv|socket timeout"
    r"|collective operation timeout|timed out (waiting|after)|RPC call to .* timed out"
    r"|initialization failed(\.| due to an exception)|Worker failed with error|Executor failed"
    r"|EngineDeadError|EngineGenerateError|DistNetworkError|DistStoreError|CancelledError|: cancelled$"
    r"|^(EOFError|TimeoutError|_?queue\.Empty|zmq\.error\.Again|KeyboardInterrupt|SystemExit)\b",
    re.IGNORECASE,
)
_ANSWER = re.compile(r' HTTP/[\d.]+" \d{3}')
_NO_PROGRESS = re.compile(r"shut|terminat|exit|abort|waiting|No available shared memory", re.IGNORECASE)
_SURVIVAL_SECONDS = 2


class Weight(IntEnum):
    """From the best candidate for a first cause to the worst."""

    CAUSE = 1
    HINT = 2  # such as a worker's death, which the kernel or the worker may explain better
    FOLLOW_ON = 3  # what a process says when another has failed


@dataclass
class Error:
    line: Line  # that states it
    text: str
    weight: Weight
    first: Line  # of its traceback
    last: Line
    process: str | None = None  # as vLLM names it
    place: str | None = None
    led_to: str | None = None  # the last exception of its chain


@dataclass(frozen=True)
class _Parsed:
    line: Line
    process: str | None
    level: str | None
    body: str


def stated_by(line: Line) -> Error:
    return Error(line, line.text, Weight.CAUSE, first=line, last=line)


def errors_in(lines: Sequence[Line], has_served: bool) -> list[Error]:
    """Without those that their process outlived, and without the kill with which systemd stops a rank."""
    found = []
    printed = []
    is_stopping = False
    for line in lines:
        if line.unit == "kernel":
            if _OF_THE_KERNEL.search(line.text):
                found.append(stated_by(line))
        elif line.unit == "rank" and line.pid == SYSTEMD:
            if line.text.startswith(("Start", "Stopping ")):
                is_stopping = line.text.startswith("Stopping ")
            elif _OF_SYSTEMD.search(line.text) and not is_stopping:
                found.append(stated_by(line))
        elif line.unit == "rank":
            printed.append(_parse(line))
    # The processes of a rank write at the same time, so their tracebacks are mixed.
    for own in grouped((one, (one.line.pid, one.process)) for one in printed).values():
        alive = _last_sign_of_life(printed, own[0].line.pid, has_served)
        found += [error for error in _of_process(own) if alive < error.last.time + _SURVIVAL_SECONDS]
    return sorted(found, key=lambda error: error.first.time)


def _parse(line: Line) -> _Parsed:
    prefix = _PREFIX.match(line.text)
    assert prefix, "each of its parts is optional"
    return _Parsed(line, prefix["process"], prefix["level"], line.text[prefix.end() :])


def _last_sign_of_life(printed: Sequence[_Parsed], pid: int, has_served: bool) -> float:
    """The API server outlives a bad request, and a start goes on after a plugin has failed to load."""
    for one in reversed(printed):
        is_starting = not has_served and one.level == "INFO" and not _NO_PROGRESS.search(one.body)
        if one.line.pid == pid and (is_starting or _ANSWER.search(one.body)):
            return one.line.time
    return 0


def _of_process(own: Sequence[_Parsed]) -> Iterator[Error]:
    rest = [one for one in own if one.level not in _HARMLESS and one.body.strip()]
    place = 0
    while place < len(rest):
        one = rest[place]
        if one.body == _TRACEBACK:
            # Python says so of an exception in a destructor or at exit, which ends nothing.
            is_ignored = place > 0 and rest[place - 1].body.startswith("Exception ignored")
            error, place = _chain(rest, place)
            if error and not is_ignored:
                yield error
            continue
        if _FATAL.search(one.body) or _TELLING.search(one.body):
            yield Error(one.line, one.body.strip(), _weight(one.body), one.line, one.line, one.process)
        place += 1


def _chain(rest: Sequence[_Parsed], start: int) -> tuple[Error | None, int]:
    """Returns the root of the chained exceptions that begin there, and the place after them."""
    root, place = _exception(rest, start)
    while root and (link := _next_link(rest, place)) is not None:
        later, place = _exception(rest, link + 1)
        if later:
            root.led_to = later.text
            root.last = later.last
    return root, place


def _next_link(rest: Sequence[_Parsed], place: int) -> int | None:
    """A message may take several lines before it."""
    for ahead in range(place, len(rest)):
        if rest[ahead].body == _TRACEBACK:
            break
        if rest[ahead].body.startswith(_LINKS):
            return ahead
    return None


def _exception(rest: Sequence[_Parsed], start: int) -> tuple[Error | None, int]:
    where = None
    for place in range(start, len(rest)):
        one = rest[place]
        if frame := _FRAME.fullmatch(one.body):
            where = f"{frame[1]}:{frame[2]}{frame[3] or ''}"
        if one.body == _TRACEBACK or one.body[0].isspace():
            continue
        text = one.body
        # pydantic's first line only counts the mistakes.
        if "validation error" in text:
            text = " ".join([text, *(more.body.strip() for more in rest[place + 1 : place + 3])])
        error = Error(one.line, text, _weight(text), rest[start].line, one.line, one.process, where)
        return error, place + 1
    return None, len(rest)


def _weight(text: str) -> Weight:
    if _FOLLOW_ON.search(text):
        return Weight.FOLLOW_ON
    return Weight.HINT if _TELLING.search(text) else Weight.CAUSE
