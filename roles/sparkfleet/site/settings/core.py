from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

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
)

_SHARED = "/ /bin /boot /dev /etc /home /lib /media /mnt /opt /proc /root /run /sbin /srv /sys /tmp /usr /var"


def _own_folder(path: Path) -> Path:
    if str(path) in _SHARED.split():
        raise ValueError(f"{path} is the system's. Name a folder for sparkfleet alone, as /opt/sparkfleet is")
    return path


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

    skip_checks: Annotated[CheckNames, PER_HOST] = ()
    """Checks whose failure does not stop a deploy. A failed check prints its name."""

    keep: Count = 2
    """How many old releases and artifacts a node keeps. The current and the previous one always stay."""
