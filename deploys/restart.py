"""Drains, restarts and proves what serves now. Edits of the inventory and the stack play no part."""

from sparkfleet import serving
from sparkfleet.release.apply import apply

apply(serving.restart)
