"""All that sparkfleet has on this node, in one call."""

import os
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import lock
from sparkfleet_runtime.node.layout import RUN, Layout
from sparkfleet_runtime.node.removal import (
    accounts,
    boot_fixes,
    configuration,
    own_records,
    ports,
    roots,
    services,
)
from sparkfleet_runtime.node.serving import units
from sparkfleet_runtime.node.system import before, root


class RemovalSurvey(TypedDict):
    is_whole: bool  # whether all that was changed is on record
    services: services.ServicesSurvey
    configuration: configuration.ConfigurationSurvey
    boot_fixes: list[boot_fixes.Fix]
    ports: ports.PortsSurvey
    netplan_error: str | None  # with the files that would be left
    roots: list[roots.RootSurvey]
    accounts: list[str]
    records: list[str]  # their folders


def survey(layout: Layout, named_root: str) -> RemovalSurvey:
    """`named_root` is the inventory's, which need not be the one in use."""
    record = before.read()
    network = ports.survey(record)
    try:
        ports.check(network)
        netplan_error = None
    except SparkfleetError as error:
        netplan_error = str(error)

    records = [str(before.FOLDER)] if own_records.present() else []
    # This run itself has taken the lock.
    if RUN.exists() and set(os.listdir(RUN)) - {lock.PATH.name}:
        records.append(str(RUN))
    return RemovalSurvey(
        is_whole=record["is_whole"],
        services=services.survey(),
        configuration=configuration.survey(record),
        boot_fixes=boot_fixes.survey(),
        ports=network,
        netplan_error=netplan_error,
        roots=[roots.survey(found) for found in _roots(layout, named_root, record)],
        accounts=list(accounts.ours()),
        records=records,
    )


def _roots(layout: Layout, named_root: str, record: before.Record) -> list[Layout]:
    """A root that was left for another is on record, or else it may be where an account has its home."""
    in_use = units.layout_in_use(layout).root
    found: dict[Path, Layout] = {}
    for path in map(Path, [str(in_use), named_root, *record["roots"], *accounts.ours().values()]):
        if root.is_ours(Layout(path)):
            found.setdefault(path.resolve(), Layout(path))
    return list(found.values())
