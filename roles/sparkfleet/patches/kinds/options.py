"""What a stack's entry, a command line or an operation says about one of the operator's own patches."""

from collections.abc import Mapping
from dataclasses import dataclass, field

LARGEST_PATCH = 16 << 20
TIME_LIMIT = 120.0


@dataclass(frozen=True)
class Options:
    """Each kind of patch reads those that concern it."""

    subdir: str = ""  # The subfolder of the tree that the patch takes as its root.
    env: Mapping[str, str] = field(default_factory=dict)  # A script's switches.
    args: tuple[str, ...] | None = None  # A script's arguments. With None, they follow from the script.
    time_limit: float = TIME_LIMIT
    reverse: bool = False  # The diff is meant for `patch -R`.
    accept: tuple[str, ...] = ()  # The ids of the placements with fuzz that the operator has accepted.
    replaces: Mapping[str, str] = field(default_factory=dict)  # An overlay's record of the tree's files.


NO_OPTIONS = Options()
