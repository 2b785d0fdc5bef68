"""Updates of the hosts' packages, driver, kernel and firmware."""

from sparkfleet.maintenance.role import update

__all__ = ["update"]
