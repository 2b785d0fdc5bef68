from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from sparkfleet.site.project import DEFAULT_STACK
from sparkfleet.site.settings.fields import (
    PER_HOST,
    CheckNames,
    Count,
    NodePath,
    Section,
    Text,
    Word,
    like,
    lower,
    split_names,
)
from sparkfleet_runtime.node.state import NO_PROFILE

PROFILE_NAME = r"\w[\w.-]{0,62}"

_SHARED = "/ /bin /boot /dev /etc /home /lib /media /mnt /opt /proc /root /run /sbin /srv /sys /tmp /usr /var"


def _own_folder(path: Path) -> Path:
    if str(path) in _SHARED.split():
        raise ValueError(f"{path} is the system's. Name a folder for sparkfleet alone, as /opt/sparkfleet is")
    return path


def _profile_name(value: object) -> object:
    """YAML reads `off` and `no` as false."""
    return NO_PROFILE if value is False else lower(value)


_Profile = Annotated[
    Word,
    BeforeValidator(_profile_name),
    like(rf"(?!.*\.ya?ml$){PROFILE_NAME}", "a profile's name, without its folder and without .yml"),
]

_RoleName = Annotated[
    Word,
    like(r"(?!.*\.py$)\w[\w-]{0,62}", "the name of a file in roles/, without the folder and without .py"),
]


class CoreSettings(Section):
    """Cluster"""

    cluster: Annotated[Word, like(r"\w[\w.-]{0,62}", "a name of letters, digits, '.', '-' and '_'")] = "lab"
    """The cluster that this host belongs to. Each cluster is one to eight hosts."""

    rank: Annotated[Count | None, PER_HOST] = None
    """The host's rank, counted from 0; rank 0 serves the API. By default, its order in the inventory."""

    root: Annotated[NodePath, AfterValidator(_own_folder)] = Path("/opt/sparkfleet")
    """The folder on each node that holds releases, artifacts and state."""

    stack: Text = DEFAULT_STACK
    """A name in `inventories/stacks` (else among the bundled stacks), or the path of a stack file."""

    profile: _Profile | None = None
    """The [profile](profiles.md) in `inventories/profiles` to lay over the inventory, or `none`. By default,
    the one that the cluster remembers. To switch: `--data sparkfleet_profile=NAME`."""

    forget_profile: _Profile | None = None
    """For `forget.py`, with `--data`: the profile [whose files the nodes let go](profiles.md#disk-space)."""

    roles: Annotated[tuple[_RoleName, ...], BeforeValidator(split_names), PER_HOST] = ()
    """[Roles of your own](roles.md) for this host, each by the name of its file in the lab's `roles/`."""

    skip_checks: Annotated[CheckNames, PER_HOST] = ()
    """Checks whose failure does not stop a deploy. A failed check prints its name."""

    keep: Count = 2
    """How many old releases and artifacts a node keeps. The current and the previous one always stay, and
    so do those of [each profile](profiles.md#disk-space)."""
