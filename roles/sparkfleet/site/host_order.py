"""The order of the group `sparks` as a plain pyinfra inventory lists it."""

from importlib import import_module
from pathlib import Path

from pyinfra.api.inventory import Inventory

from sparkfleet.site.ansible import GROUP
from sparkfleet.site.options import pyinfra_options


def as_listed(inventory: Inventory, names: list[str]) -> list[str]:
    """pyinfra sorts every group by each host's first mention in the file, and forgets the order listed.

    So the file is run once more, but only if something before `sparks` can have mentioned a host.
    """
    file = pyinfra_options().get("inventory")
    if not (file and Path(file).is_file() and inventory.groups.get(GROUP)):
        return names
    util = import_module("pyinfra_cli.util")
    defines_all = "all" in util.PYTHON_CODES[file].co_names
    if next(iter(inventory.group_data)) == GROUP and not defines_all:
        return names
    group = util.exec_file(file).get(GROUP, [])
    members = group[0] if isinstance(group, tuple) else group
    listed = [member[0] if isinstance(member, tuple) else member for member in members]
    # Hosts that a connector supplies have no place in the list.
    return list(dict.fromkeys([*(name for name in listed if name in names), *names]))
