"""Updates the hosts' packages, driver, kernel and firmware, and then proves the launch that served."""

from sparkfleet import maintenance
from sparkfleet.release.apply import apply

apply(maintenance.update)
