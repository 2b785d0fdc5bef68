"""One file that describes a fleet, however broken, to somebody who must not learn whose it is."""

from sparkfleet.report.command import write_file

__all__ = ["write_file"]
