"""A stack's patches, planned against its pinned sources."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from textwrap import indent

from sparkfleet.packages.archives import fetch
from sparkfleet.patches.kinds.catalog import load_bundled, load_file, switched_on
from sparkfleet.patches.kinds.options import NO_OPTIONS, TIME_LIMIT, Options
from sparkfleet.patches.kinds.scripts.script import Script
from sparkfleet.patches.planning.compiled import Installation
from sparkfleet.patches.planning.planner import Series
from sparkfleet.patches.stacks import plan_cache
from sparkfleet.patches.tree.files import ChangeSet
from sparkfleet.patches.verdicts import Outcome, Patch, Verdict
from sparkfleet.site.lock import Pin, read_lock_if_any
from sparkfleet.site.stack import PatchEntry, Stack
from sparkfleet_runtime.errors import InputError


@dataclass(frozen=True)
class Listed:
    patch: Patch
    source: str
    expected: Verdict | None  # None for one that an environment variable turned on


@dataclass(frozen=True)
class Planned:
    listed: Listed
    outcome: Outcome
    diff: str

    @property
    def as_expected(self) -> bool:
        verdict = self.outcome.verdict
        return verdict is not Verdict.CONFLICT and self.listed.expected in (None, verdict)


def listed_patches(stack: Stack) -> list[Listed]:
    listed = []
    mistakes = []
    for number, entry in enumerate(stack.patches, 1):
        try:
            listed.append(_load(stack, entry))
        except InputError as error:
            mistakes.append(f"{stack.path}: patches[{number}]: {error}")
    if mistakes:
        raise InputError("\n".join(mistakes))
    for patch in switched_on():
        if patch.package in stack.sources and all(item.patch != patch for item in listed):
            listed.append(Listed(patch, patch.package, None))
    return listed


def plan_stack(stack: Stack, settings: object = None, lock: Mapping[str, Pin] | None = None) -> list[Planned]:
    """In the stack's order. Each source's patches are one series. `lock` stands in for the stack's own."""
    listed = listed_patches(stack)
    if lock is None:
        lock = read_lock_if_any(stack)
    packages = tuple(sorted({*lock, *map(stack.distribution, stack.sources)}))
    results = {}
    for source in dict.fromkeys(item.source for item in listed):
        patches = [item.patch for item in listed if item.source == source]
        archive = fetch(stack, source, settings, lock)
        installation = Installation(stack.source(source).build, packages)
        results[source] = iter(plan_cache.plan(archive, patches, stack.machine, installation))
    return [Planned(item, *next(results[item.source])) for item in listed]


def changes_by_source(planned: list[Planned]) -> dict[str, ChangeSet]:
    return {
        source: Series(tuple(item.outcome for item in planned if item.listed.source == source)).changes
        for source in dict.fromkeys(item.listed.source for item in planned)
    }


def refusal(stack: Stack, planned: Planned) -> str:
    """Why a deploy does not go on with this verdict, and what to do about it."""
    listed, outcome = planned.listed, planned.outcome
    remedy = {
        Verdict.CONFLICT: "Update the patch, or pin a version that it fits.",
        Verdict.NOT_NEEDED: 'Take it out of the stack, or set expect = "not-needed".',
        Verdict.NOT_APPLICABLE: 'Check whether its files moved; if not, set expect = "not-applicable".',
    }.get(outcome.verdict, f'If that is right, set expect = "{outcome.verdict}".')
    if isinstance(listed.patch, Script) and outcome.verdict is Verdict.NOT_APPLICABLE:
        remedy = (
            'If the script wants a switch or a subfolder, give it env = { NAME = "1" } or root = "FOLDER".'
        )
    pin = stack.source(listed.source).pin
    expected = f", and the stack expects {listed.expected}" if listed.expected else ""
    refused = (
        f"{stack.path.name}: the verdict of {outcome.name} on {listed.source} {pin} "
        f"is {outcome.verdict}{expected}: {outcome.reason.rstrip('.')}. {remedy}"
    )
    return f"{refused}\n{indent(outcome.detail, '  ')}" if outcome.detail else refused


def _load(stack: Stack, entry: PatchEntry) -> Listed:
    expected = Verdict(entry.expect)
    options = Options(
        subdir=entry.root,
        env=entry.env,
        args=entry.args,
        time_limit=entry.timeout or TIME_LIMIT,
        reverse=entry.reverse,
        accept=entry.accept,
    )
    if entry.path:
        path = stack.path.parent / os.path.expanduser(entry.path)
        patch = load_file(path, entry.path, options)
        return Listed(patch, str(entry.source), expected)
    if options != NO_OPTIONS:
        raise InputError("a bundled patch takes only source and expect. Take the other keys out.")
    bundled = load_bundled(str(entry.name))
    return Listed(bundled, stack.source_name(entry.source or bundled.package), expected)
