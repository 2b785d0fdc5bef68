"""Hands pyinfra the group `sparks` of the Ansible inventory in lab/, or of the one in ANSIBLE_INVENTORY."""

from sparkfleet.release.command_line import take_over
from sparkfleet.site.inventory import ansible_groups

take_over()  # pyinfra's prompts and Ctrl-C, which would exit 0 from a run that did not finish
globals().update(ansible_groups(__file__))
