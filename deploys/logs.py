"""Prints the logs of all ranks and watchdogs, merged by time, or the last failure. Changes nothing.

--data sparkfleet_logs_follow=true     go on until Ctrl-C
--data sparkfleet_logs_since=2h        or yesterday, or '2026-12-30 14:00'
--data sparkfleet_logs_failure=true    the last failure, with its first cause on top
"""

from sparkfleet import logs
from sparkfleet.release.apply import apply

apply(logs.show, read_only=True)
