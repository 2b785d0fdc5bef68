"""Journals that are written as text, one line for each entry: `SECONDS RANK WHO TEXT`.

WHO is `watch`, `kernel`, `systemd` (about the rank), `init` (about the watchdog), or the id of one of the
rank's processes. `SECONDS RANK boot` begins a new boot.
"""

from collections import defaultdict

from sparkfleet_runtime.node.serving.units import SERVE, WATCH

_FIELDS = {
    "watch": {"_SYSTEMD_UNIT": WATCH, "_PID": "400"},
    "init": {"UNIT": WATCH, "_PID": "1"},
    "systemd": {"UNIT": SERVE, "_PID": "1"},
    "kernel": {"_TRANSPORT": "kernel"},
}


class Journal:
    """Stands for journalctl and the clocks, below the node's real functions."""

    def __init__(self):
        self.entries = []
        self.boot = "boot0"

    def add(self, time, who, message):
        if who == "boot":
            self.boot = f"boot{len(self.entries) + 1}"
            return
        microseconds = str(int(time * 1e6))
        stamps = {"__REALTIME_TIMESTAMP": microseconds, "__MONOTONIC_TIMESTAMP": microseconds}
        place = {"_BOOT_ID": self.boot, "__CURSOR": str(len(self.entries))}
        fields = _FIELDS.get(who, {"_SYSTEMD_UNIT": SERVE, "_PID": who})
        self.entries.append({**fields, **stamps, **place, "MESSAGE": message})

    def read(self, arguments, cursor):
        step = -1 if "--reverse" in arguments else 1
        groups = " ".join(word for word in arguments if word != "--reverse").split(" + ")
        matches = [dict(word.split("=") for word in group.split()) for group in groups]
        for entry in self.entries[int(cursor) if cursor else None :: step]:
            if any(match.items() <= entry.items() for match in matches):
                yield entry


def journals(story, start=0):
    """By rank."""
    found = defaultdict(Journal)
    for line in filter(str.strip, story.split("\n")):
        seconds, rank, who, text = f"{line} ".lstrip().split(" ", 3)
        found[int(rank)].add(start + float(seconds), who, text.removesuffix(" "))
    return found


def printed(seconds, rank, pid, text, process=None, level="ERROR"):
    """As vLLM logs a text of several lines."""
    prefix = f"({process} pid={pid}) {level} 01-01 05:15:17 [executor.py:953] " if process else ""
    return "".join(f"\n{seconds} {rank} {pid} {prefix}{line}" for line in text.split("\n"))


def traceback(*exceptions, link="The above exception was the direct cause of the following exception:"):
    """The root comes first."""
    parts = [
        "Traceback (most recent call last):\n"
        f'  File "/opt/venv/lib/python3.12/site-packages/vllm/worker.py", line {10 + number}, in step\n'
        f"    step()\n    ^^^^^^\n{exception}"
        for number, exception in enumerate(exceptions)
    ]
    return f"\n\n{link}\n\n".join(parts)


def start(seconds, last_failure=""):
    return f"""
        {seconds} 0 watch idle; cluster starting{last_failure}
        {seconds}.1 0 systemd Starting sparkfleet-serve.service - vLLM rank...
        {seconds}.1 1 systemd Starting sparkfleet-serve.service - vLLM rank...
        {seconds}.2 0 watch rank is pid {seconds + 500}; cluster starting{last_failure}
        {seconds}.2 1 watch rank is pid {seconds + 600}"""


def serving(seconds):
    return f"{start(seconds)}\n{seconds + 20} 0 watch rank is pid {seconds + 500}; cluster serving"


def stop(seconds, rank, state="idle"):
    return f"""
        {seconds} {rank} systemd Stopping sparkfleet-serve.service - vLLM rank...
        {seconds} {rank} systemd sparkfleet-serve.service: Main process exited, code=killed, status=9/KILL
        {seconds} {rank} watch {state}"""


def failing(seconds, reason, counts=True):
    """Rank 0 notices, and both ranks are stopped."""
    said = f"; failure 1: {reason}" if counts else f"; failure: {reason}"
    noticed = f"\n{seconds} 0 watch rank is pid 500{said}"
    return noticed + stop(seconds + 0.1, 0, f"idle{said}") + stop(seconds + 0.5, 1)
