"""Plans one patch operation for one host. Nothing here writes to it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from pyinfra.api.host import Host

from sparkfleet.operations.errands import Errands
from sparkfleet.operations.forecast import Forecast, memory_of
from sparkfleet.operations.host_tree import HostTree
from sparkfleet.patches.kinds.diffs.diff import Diff
from sparkfleet.patches.kinds.overlay import OverlayFolder
from sparkfleet.patches.local.actions import Update, plan_apply, plan_revert
from sparkfleet.patches.local.journal import Journal
from sparkfleet.patches.local.ledger import Ledger, Record, inputs_of, version_of
from sparkfleet.patches.planning.planner import MACHINES, Series
from sparkfleet.patches.tree.views import Overlay, Tree
from sparkfleet.patches.verdicts import Outcome, Patch

_HEADER = re.compile(r"^(?:---|\+\+\+) ([^\t\r\n]+)", re.MULTILINE)


@dataclass(frozen=True)
class Plan:
    root: str
    journal: Journal
    update: Update
    is_due: bool
    is_interrupted: bool  # Whether a killed run has left a change to undo.

    @property
    def outcome(self) -> Outcome:
        return self.update.series.outcomes[-1]

    def carry_out(self) -> None:
        if self.is_interrupted:
            self.journal.recover()
        if self.is_due:
            self.journal.commit(self.update.series.changes, self.update.records, self.update.prune)


def plan(host: Host, path: str, patch: Patch, present: bool) -> Plan:
    tree = HostTree(Errands(host), path)
    journal = Journal(tree)
    tree.fetch(_likely_paths(patch, journal.records))
    machine = MACHINES.get(tree.machine, tree.machine)

    forecast = Forecast() if host.state.is_executing else memory_of(host).forecast
    view = forecast.view(tree.root, journal.view())
    records = forecast.records.get(tree.root, journal.records)
    is_interrupted = journal.unfinished is not None and tree.root not in forecast.records

    def work_out() -> Update:
        if not present:
            return plan_revert(view, records, [patch], machine)
        is_first_use = _claim(host, tree.root, patch)
        update = plan_apply(view, records, [patch], machine)
        if not update.series.fits and is_first_use and _is_outdated(view, records, patch, machine):
            return _plan_replacement(view, records, patch, machine)
        return update

    update = tree.copy.settle(patch.origin, work_out)
    is_due = update.is_due(records)
    if update.series.fits and (is_due or is_interrupted):
        forecast.add(tree.root, update)
    return Plan(tree.root, journal, update, is_due, is_interrupted)


def _claim(host: Host, root: str, patch: Patch) -> bool:
    """Only a patch's first operation may replace it. Two would take each other out at every run."""
    operation = str(host.current_op_hash)
    first_use = memory_of(host).first_use
    owners = {first_use.setdefault((root, key), operation) for key in (patch.origin, version_of(patch))}
    return owners == {operation}


def _is_outdated(tree: Tree, records: Sequence[Record], patch: Patch, machine: str) -> bool:
    """Whether the tree has this patch from before it was edited, or with other options."""
    record = Ledger(records, tree).find(patch)
    return record is not None and record.inputs != inputs_of(patch, machine)


def _plan_replacement(tree: Tree, records: Sequence[Record], patch: Patch, machine: str) -> Update:
    """Takes the old version out and puts this one in, as one change."""
    out = plan_revert(tree, records, [patch], machine)
    if not out.series.fits:
        return out
    without = Overlay(tree, {path: edit.after for path, edit in out.series.changes.items()})
    anew = plan_apply(without, out.records, [patch], machine)
    [outcome] = anew.series.outcomes
    kept = list(anew.records)
    if outcome.changes:
        # The folders that the old version made are still there, so the new one takes them over.
        kept[-1] = replace(kept[-1], folders=tuple(sorted({*kept[-1].folders, *out.prune})))
    outcome = replace(outcome, reason=f"in place of its earlier version; {outcome.reason}")
    return Update(Series((*out.series.outcomes, outcome)), kept, out.prune | anew.prune)


def _likely_paths(patch: Patch, records: Sequence[Record]) -> Iterator[str]:
    """Files that the plan will read. A wrong guess costs only time."""
    for record in records:
        yield from record.changes
    if isinstance(patch, OverlayFolder):
        yield from _endings(patch.files, patch.subdir)
    if isinstance(patch, Diff):
        yield from _endings(_HEADER.findall(patch.text.decode(errors="replace")), patch.subdir)


def _endings(paths: Iterable[str], subdir: str) -> Iterator[str]:
    """Each path, without any number of its leading folders."""
    for path in paths:
        parts = path.split("/")
        for depth in range(len(parts)):
            yield "/".join(filter(None, [subdir, *parts[depth:]]))
