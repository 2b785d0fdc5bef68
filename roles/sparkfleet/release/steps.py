"""A planned deploy: printing it, and carrying it out."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby

import click

from sparkfleet import console
from sparkfleet.release.diffs import coloured
from sparkfleet.release.plan import Change, Item, Note, Problem, Role, Run
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.site import secrets
from sparkfleet.site.ansible import CLOSED_VAULT
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.wording import grouped


@dataclass(frozen=True)
class Step:
    title: str
    items: Sequence[Item]

    @property
    def changes(self) -> list[Change]:
        return [item for item in self.items if isinstance(item, Change)]

    @property
    def notes(self) -> list[Note]:
        """Each once, though every cluster may yield it."""
        return list(dict.fromkeys(item for item in self.items if isinstance(item, Note)))

    @property
    def shown_notes(self) -> list[Note]:
        return [note for note in self.notes if console.is_verbose() or not note.routine]

    def touches(self, host: str) -> bool:
        return any(node.name == host for change in self.changes for node in change.nodes)

    def execute(self) -> None:
        if not self.changes:
            return
        with console.showing_progress(self.title):
            for is_single, batch in groupby(self.changes, lambda change: len(change.nodes) == 1):
                if is_single:
                    by_node = grouped((change, change.nodes[0]) for change in batch)
                    each(by_node.values(), _run_in_order)
                else:
                    _run_in_order(batch)


def plan(run: Run, roles: Sequence[Role], lenient: bool) -> list[Step]:
    """One step for each role. `lenient` hands a role's failure to the last role, as a problem to report."""
    has_settings = all(cluster.is_whole for cluster in run.clusters)
    steps = []
    for role in roles:
        start = len(run.items)
        try:
            if has_settings or not role.needs_settings:
                _plan_role(run, role)
        except SparkfleetError as error:
            if not lenient or role is roles[-1]:
                raise
            if CLOSED_VAULT in str(error):
                # A run that only reports needs no vault, although an owner's role may.
                run.warn(f"{role.title}: not checked for drift. {error}")
                run.unchecked.append(role.title)
            else:
                run.items.append(Problem(None, None, f"{role.title}: {error}"))
        steps.append(Step(role.title, run.items[start:]))
    return steps


def _plan_role(run: Run, role: Role) -> None:
    with nullcontext() if role.owns_output else console.showing_progress(f"Planning {role.title}"):
        # One at a time, since a planner may look at what it has yielded.
        for item in role.plan(run):
            run.items.append(item)


def intentions(steps: Iterable[Step]) -> set[tuple[str, str, str]]:
    """The host, summary and diff of each change: what an operator agrees to."""
    found: set[tuple[str, str, str]] = set()
    for step in steps:
        for change in step.changes:
            found.update((node.name, change.summary, change.diff) for node in change.nodes)
    return found


def describe(steps: Iterable[Step]) -> Iterator[str]:
    for step in steps:
        if step.changes or step.shown_notes:
            yield click.style(step.title, bold=True)
        for note in step.shown_notes:
            yield textwrap.indent(secrets.masked(note.text), "  ")
            yield from coloured(note.diff)
        alike = grouped((change, (change.summary, change.diff)) for change in step.changes)
        for (summary, diff), changes in alike.items():
            hosts = names(node for change in changes for node in change.nodes)
            yield f"  {click.style('~', fg='yellow')} {hosts}: {secrets.masked(summary)}"
            yield from coloured(diff)


def headlines(steps: Iterable[Step]) -> Iterator[str]:
    """One line for each note, without its diff. A long note keeps its end, which has the remedy."""
    for step in steps:
        for note in step.shown_notes:
            line, _, rest = secrets.masked(note.text).partition("\n")
            if rest:
                line += f" ... {rest.splitlines()[-1].strip()}"
            remark = " (-v shows more)" if rest or note.diff else ""
            yield f"{click.style(step.title, bold=True)}: {line}{remark}"


def problem_lines(problems: Iterable[Problem]) -> list[str]:
    """One line for all the hosts that share a problem."""
    alike = grouped((problem.node, (problem.check, problem.message)) for problem in problems)
    lines = []
    for (check, message), nodes in alike.items():
        hosts = names(node for node in nodes if node)
        line = f"{hosts}: {message}" if hosts else message
        if check:
            line += f" [check: {check}]"
        lines.append(line)
    return lines


def names(nodes: Iterable[Node]) -> str:
    return ", ".join(dict.fromkeys(node.name for node in nodes))


def _run_in_order(changes: Iterable[Change]) -> None:
    for change in changes:
        change.action()
