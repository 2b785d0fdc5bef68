"""What passes between the agent, which is root, and a check's worker, which is not."""

from typing import TypedDict

from sparkfleet_runtime.node.layout import RUN
from sparkfleet_runtime.node.state import Launch

FOLDER = RUN / "check"
ORDER, OUTCOME, MODEL = FOLDER / "order.json", FOLDER / "outcome.json", FOLDER / "model"


class Order(TypedDict):
    check: str
    launch: Launch  # with ports of its own
    rank: int
    prompt_tokens: int
    agent: int  # the worker ends with this process
    reserve: int  # and when fewer bytes than this are free
