"""What passes between the agent, which is root, and a check's worker, which is not."""

from typing import Any, NotRequired, TypedDict

from sparkfleet_runtime.node.checks.workload import Workload
from sparkfleet_runtime.node.layout import RUN
from sparkfleet_runtime.node.state import Launch

FOLDER = RUN / "check"
ORDER, OUTCOME, MODEL = FOLDER / "order.json", FOLDER / "outcome.json", FOLDER / "model"
DRAFTER = FOLDER / "drafter"


class Subject(TypedDict):
    """What the checks are run on, beside a launch."""

    model: dict[str, Any]  # its config.json
    drafter: dict[str, Any] | None  # that of another model that drafts
    workload: Workload
    flags: NotRequired[list[list[str]]]  # for the check `flags`: the real launch's, each with its values


class Order(TypedDict):
    check: str
    launch: Launch  # with ports of its own
    rank: int
    workload: Workload
    flags: list[list[str]]
    agent: int  # the worker ends with this process
    reserve: int  # and when fewer bytes than this are free
    hold: str | None  # and when the watchdog leaves this trial, which was held to make room
