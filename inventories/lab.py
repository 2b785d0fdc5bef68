"""Hands pyinfra the group `sparks` of the Ansible inventory in lab/, or of the one in ANSIBLE_INVENTORY."""

from sparkfleet.site.inventory import ansible_groups

globals().update(ansible_groups(__file__))
