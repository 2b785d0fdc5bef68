"""Keeps what clients sent, and what the model answered, out of a rank's log.

vLLM quotes requests in its request log, in its dump after a crash, and in the messages of exceptions. No
pattern finds them all. So a line stays whole only if it is from before the engine took requests. Of a later
line, only a part that is known to be safe stays.
"""

import re
from collections.abc import Iterable

WITHHELD = "[withheld]"

_JOURNAL = re.compile(r"\d{4}-\d\d-\d\dT\S+ (?P<program>[\w.@-]+)\[(?P<pid>\d+)\]: ?")
_ORIGIN = re.compile(
    r"(?:\((?P<process>\w+) pid=\d+\) ?)*(?:\[rank\d+\]: ?)?"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d [\d:]{8} \[(?P<file>[\w./]+):\d+\] ?)?"
)
_TAKES_REQUESTS = re.compile(
    r"Application startup complete|Starting vLLM (API )?server|Available routes|Avg prompt throughput"
    r'|Received request|Request \S+ (details|JSON body)|Generated response|Dumping | HTTP/1\.\d"'
    r"|response_body=|request_logger\.py:\d+\] (?!`--enable-log-requests)|prompt_token_ids[=:]"
)
_FRAME = re.compile(r'[ |+]*+File "[^"]+\.(py|pyx)", line \d+,? in [\w<>.]+$')
_SOURCE = re.compile(r"[ |+]{4,40}+\S")
_SAFE = re.compile(
    r"[ |+]*+(Exception Group )?Traceback \(most recent call last\):$"
    r"|During handling of the above exception, another exception occurred:$"
    r"|The above exception was the direct cause of the following exception:$"
    r"|Engine \d+: Avg prompt throughput:[\w .,:%/]+$|SpecDecoding metrics:[\w .,:%/-]+$"
    r"|Dumping scheduler stats:|Dumping scheduler output for model execution:"
    r"|(INFO: +)?(Application startup complete\.|Shutting down)$"
    r"|EngineCore encountered a fatal error\.$|WorkerProc hit an exception\.$"
    r"|Worker proc [\w-]+ died unexpectedly|No available shared memory broadcast block found in \d+ seconds"
    r"|Fatal Python error: [\w ]{1,40}$|terminate called after throwing an instance of '[\w:]+'$"
)
_ACCESS = re.compile(r'(INFO: +\S+ - "[A-Z]+ )(/v1/[a-z/]+|/[a-z]*)\S*( HTTP/1\.\d" \d{3})')
# NCCL, torch's C++ and CUDA's assertions, which never see a request's text.
_NATIVE = re.compile(
    r"(\[[\d :-]+\] )?\S+:\d+:\d+ \[\d+\] .*NCCL (WARN|INFO) |\[[EWF]\d{3,4} [\d:.]+ \w+\.[ch]pp:\d+\] "
    r"|frame #\d+: |\S+\.(cu|cuh|h):\d+: .*Assertion| *what\(\): +(CUDA|NCCL|\[PG )"
)
_EXCEPTION = re.compile(r"[ |+]*+(?P<kind>[\w.]*(?:Error|Exception))(?:: (?P<message>.*))?$")
_OF_THE_MACHINE = re.compile(r"CUDA (error|out of memory)|NCCL error|Triton Error|RPC call to \w+ timed out")
# The engine's core and its workers get token ids. The only text that reaches them is a grammar.
_BELOW_THE_TEXT = ("EngineCore", "Worker")
_GRAMMAR = re.compile(r"grammar|schema|regex|json|ebnf|lark|guidance|outlines|structur|pars(e|ing)", re.I)
_DATA = re.compile(r"""["'{].*|[\[(] ?-?\d+(, *-?\d+){4,}.*""")


def without_requests(lines: Iterable[str]) -> list[str]:
    """The lines are the journal's. Its end may begin anywhere, so the engine serves until a start is seen."""
    kept: list[str] = []
    is_serving = True
    follows_frame = False
    for line in lines:
        stamp = _JOURNAL.match(line)
        if stamp and (stamp["program"], stamp["pid"]) == ("systemd", "1"):
            is_serving = is_serving and not line.startswith(("Starting ", "Started "), stamp.end())
            kept.append(line)
            continue
        origin = _ORIGIN.match(line, stamp.end() if stamp else 0)
        assert origin
        message = line[origin.end() :]
        is_serving = is_serving or bool(_TAKES_REQUESTS.search(line))
        if not is_serving:
            kept.append(_without_token_ids(line))
            continue

        safe = _safe_part(message, origin["process"] or "", follows_frame)
        follows_frame = bool(_FRAME.match(message))
        if safe == WITHHELD and kept and kept[-1].endswith(f" {WITHHELD}"):
            continue
        if message.strip(" ^~|"):
            kept.append(line[: origin.end()] + safe)
    return kept


def _safe_part(message: str, process: str, follows_frame: bool) -> str:
    if _FRAME.match(message) or _NATIVE.match(message):
        return _without_token_ids(message)
    if follows_frame and _SOURCE.match(message):
        return message
    if safe := _SAFE.match(message):
        return message if safe.end() == len(message) else f"{safe[0]} {WITHHELD}"
    if access := _ACCESS.match(message):
        return "".join(access.groups())
    if exception := _EXCEPTION.match(message):
        said = exception["message"] or ""
        is_technical = process.startswith(_BELOW_THE_TEXT) and not _GRAMMAR.search(message)
        if is_technical or _OF_THE_MACHINE.match(said) or not said:
            return _DATA.sub(WITHHELD, message)
        return f"{exception['kind']}: {WITHHELD}"
    return WITHHELD


def _without_token_ids(line: str) -> str:
    """A worker's log does not show when the engine began to serve."""
    line = re.sub(r"((?:token_ids|input_ids|_tokens|stop|bad_words)'?[=:] ?[\[{]).*", rf"\1{WITHHELD}", line)
    return re.sub(r"tensor\(\[.*", f"tensor({WITHHELD})", line)
