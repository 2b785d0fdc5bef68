"""Ansible's SSH options as pyinfra host data.

OpenSSH itself works out what they and ~/.ssh/config mean, because paramiko reads only part of that language.
The outcome is written to flat files per host, which paramiko and `ssh -F` understand alike.
"""

from sparkfleet.site.ssh.host_data import host_data
from sparkfleet.site.ssh.route import Route, find_route

__all__ = ["Route", "find_route", "host_data"]
