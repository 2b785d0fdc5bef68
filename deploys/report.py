"""Writes one file for a bug report, without secrets, names, addresses or prompts. Changes nothing."""

from sparkfleet import report

report.write_file()
