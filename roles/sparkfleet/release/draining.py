"""Letting a serving rank 0 finish its requests, before a change cuts them off."""

from sparkfleet.release.plan import Run
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.serving import drain
from sparkfleet_runtime.node.state import Launch


def finish_requests(run: Run, head: Node, launch: Launch) -> None:
    limit = head.settings.drain_timeout
    run.say(f"    Letting running requests finish, for up to {limit:g} s")
    if left := head.call(drain.drain, launch, limit):
        run.warn(f"{left} requests outlasted sparkfleet_drain_timeout and are cut off.")
