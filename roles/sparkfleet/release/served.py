"""What a plan compares with, so that it can leave out what stays as it is."""

from dataclasses import dataclass

from sparkfleet.cluster.values import Value
from sparkfleet_runtime.node.state import Launch


@dataclass(frozen=True)
class Served(Value):
    launch: Launch  # the last that was proved
