"""A failure, for people and for programs."""

from collections.abc import Iterator

from sparkfleet.logs.failure import Failure, Finding
from sparkfleet.logs.lines import SYSTEMD
from sparkfleet.logs.output import Output, as_object, for_people, for_programs


def describe(finding: Finding, out: Output) -> Iterator[str]:
    if finding.failure:
        yield from _summary(finding.cluster, finding.failure)
        if finding.failure.lines:
            yield ""
            yield from map(out.labelled, finding.failure.lines)
    elif finding.searched_from is None:
        yield f"{finding.cluster}: no failure, since no watchdog has logged anything."
    else:
        yield f"{finding.cluster}: no failure in the logs since {for_people(finding.searched_from)}."


def for_json(finding: Finding) -> dict[str, object]:
    failure = finding.failure
    if not failure:
        return {"cluster": finding.cluster, "failure": None}
    cause, incident = failure.cause, failure.incident
    details = {"text": cause.text, "process": cause.process, "place": cause.place, "led_to": cause.led_to}
    found = {
        "time": for_programs(incident.time),
        "cause": as_object(cause.line) | details,
        "watchdog": list(map(as_object, incident.said)),
        "healed": for_programs(incident.healed) if incident.healed else None,
        "lines": list(map(as_object, failure.lines)),
    }
    return {"cluster": finding.cluster, "failure": found}


def _summary(cluster: str, failure: Failure) -> Iterator[str]:
    cause, incident = failure.cause, failure.incident
    yield f"First cause, on {cause.line.host}: {cause.text}"
    if cause.place:
        yield f"  raised at {cause.place}"
    if cause.led_to:
        yield f"  led to {cause.led_to}"
    if cause.line in incident.said:
        yield "  So says the watchdog. No rank has logged an error that explains it."
    elif cause.line in incident.reboots:
        yield f"  at {for_people(cause.line.time)}"
    else:
        writer = "systemd" if cause.line.pid == SYSTEMD else cause.process or f"the {cause.line.unit}"
        yield f"  logged by {writer} at {for_people(cause.line.time)}"
    yield f"{cluster} failed at {for_people(incident.time)}."
    for line in incident.said:
        if line is not cause.line:
            yield f"  {line.host}'s watchdog: {line.text}"
    if incident.healed:
        yield f"It served again at {for_people(incident.healed)}."
