"""A build and its outcome, as the deploy and the status table put it."""

from sparkfleet_runtime.node.fusions import Outcome, is_gain
from sparkfleet_runtime.node.fusions_build.unit import BuildStatus

STARTED = (
    "they build in the background, and switch on once verified. deploys/status.py shows how far they are."
)
_RETRY = (
    "To try again, add `--data sparkfleet_fusions_retry=true`; to do without, set sparkfleet_fusions: false."
)


def build_label(build: BuildStatus) -> str:
    if build["waiting_for"]:
        return "waiting"
    return f"building {build['count']}" if build["count"] else "building"


def build_sentence(build: BuildStatus) -> str:
    if build["waiting_for"]:
        return f"the build waits for {build['waiting_for']}."
    return f"the build is under way: {build['step'] or 'Starting'}."


def label(outcome: Outcome) -> str:
    if outcome["state"] == "verified":
        return f"{'verified' if is_gain(outcome) else 'off, slower'} {outcome['speed_ratio'] or 0:.2f}x"
    return {"failed": "failed", "active": "off, wrong"}.get(outcome["state"], f"off, {outcome['state']}")


def sentence(outcome: Outcome) -> str:
    if outcome["state"] == "verified":
        return f"{'verified and on' if is_gain(outcome) else 'they stay off'}: {outcome['reason']}"
    what = "the build failed" if outcome["state"] == "failed" else "they stay off"
    return f"{what}: {outcome['reason']}\nServing does not depend on them. {_RETRY}"
