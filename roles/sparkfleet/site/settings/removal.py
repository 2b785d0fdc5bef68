from typing import Annotated

from sparkfleet.site.settings.fields import PER_HOST, Section


class RemovalSettings(Section):
    """Removal"""

    remove_models: Annotated[bool, PER_HOST] = False
    """For [`remove.py`](removal.md), with `--data`: delete sparkfleet's copies of the models too."""

    remove_boot_fixes: Annotated[bool, PER_HOST] = False
    """For `remove.py`, with `--data`: delete [the fixes that a host needs](removal.md#boot-fixes), in place
    of handing them over. It may then reset every 20 minutes, or not boot."""
