"""A planned deploy: printing it, and carrying it out."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import click

from sparkfleet import console
from sparkfleet.release.plan import Change, Item, Note, Problem, Role, Run
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.site import secrets
from sparkfleet_runtime.errors import SparkfleetError

_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@dataclass(frozen=True)
class Step:
    title: str
    items: Sequence[Item]

    @property
    def changes(self) -> list[Change]:
        return [item for item in self.items if isinstance(item, Change)]

    def execute(self) -> None:
        with console.reassuring(self.title):
            for single, batch in groupby(self.changes, lambda change: len(change.nodes) == 1):
                queues: dict[Node | None, list[Change]] = defaultdict(list)
                for change in batch:
                    queues[change.nodes[0] if single else None].append(change)
                each(queues.values(), _run_in_order)


def plan(run: Run, roles: Sequence[Role], lenient: bool) -> list[Step]:
    """`lenient` hands a role's failure to the last role, as a problem to report."""
    steps = []
    for role in roles:
        start = len(run.items)
        with console.reassuring(f"Planning {role.title}"):
            try:
                for item in role.plan(run):
                    run.items.append(item)
            except SparkfleetError as error:
                if not lenient or role is roles[-1]:
                    raise
                run.items.append(Problem(None, None, f"{role.title}: {error}"))
        steps.append(Step(role.title, run.items[start:]))
    return steps


def describe(steps: Iterable[Step]) -> Iterator[str]:
    for step in steps:
        shared: dict[tuple[str, str], list[Node]] = defaultdict(list)
        for change in step.changes:
            shared[change.summary, change.diff] += change.nodes
        notes = dict.fromkeys(item.text for item in step.items if isinstance(item, Note))
        if shared or notes:
            yield click.style(step.title, bold=True)
        yield from (textwrap.indent(secrets.masked(note), "  ") for note in notes)
        for (summary, diff), nodes in shared.items():
            yield f"  {click.style('~', fg='yellow')} {names(nodes)}: {secrets.masked(summary)}"
            # Not indented, so that it can be cut out and applied.
            yield from (click.style(line, fg=_DIFF_COLOURS.get(line[:1])) for line in diff.splitlines())


def problem_lines(problems: Iterable[Problem]) -> list[str]:
    """One line for all the hosts that share a problem."""
    shared: dict[tuple[str | None, str], list[Node]] = defaultdict(list)
    for problem in problems:
        shared[problem.check, problem.message] += [problem.node] if problem.node else []
    return [
        (f"{names(nodes)}: " if nodes else "") + message + (f" [check: {check}]" if check else "")
        for (check, message), nodes in shared.items()
    ]


def names(nodes: Iterable[Node]) -> str:
    return ", ".join(dict.fromkeys(node.name for node in nodes))


def _run_in_order(changes: Iterable[Change]) -> None:
    for change in changes:
        change.action()
