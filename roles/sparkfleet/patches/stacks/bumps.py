"""Tries a stack with other pins before anything depends on them. It touches no host."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from packaging.specifiers import Specifier

from sparkfleet.packages.archives import fetch
from sparkfleet.packages.locking import resolve
from sparkfleet.patches.planning.report import table
from sparkfleet.patches.stacks import editing, imports
from sparkfleet.patches.stacks.series import Planned, changes_by_source, listed_patches, plan_stack, refusal
from sparkfleet.patches.tree.views import Overlay, open_tree
from sparkfleet.patches.verdicts import Verdict
from sparkfleet.site.engine_rules import stack_mistakes
from sparkfleet.site.files import Snapshot
from sparkfleet.site.lock import Pin, former_pins, parse_lock
from sparkfleet.site.stack import Stack
from sparkfleet_runtime.errors import InputError, SparkfleetError

_PLUGIN = Path(str(files("sparkfleet_runtime"))) / "plugin"


@dataclass(frozen=True)
class Bump:
    candidate: Stack
    lock: str
    moves: dict[str, tuple[str | None, str | None]]  # None: not in the stack
    followed: list[str]  # pins in `requires` that had to move too
    patches: list[Planned]
    plugin_imports: dict[str, bool]  # whether each exists
    problems: list[str]

    def write(self, snapshot: Snapshot) -> None:
        # A deploy refuses any other verdict than the expected one, so the expectations move too.
        listed = enumerate(self.patches[: len(self.candidate.patches)])
        expected = {place: item.outcome.verdict.value for place, item in listed if not item.as_expected}
        editing.write(self.candidate, self.lock, expected, snapshot)

    def as_json(self) -> dict[str, object]:
        return {
            "ok": not self.problems,
            "stack": str(self.candidate.path),
            "moves": [{"name": name, "from": old, "to": new} for name, (old, new) in self.moves.items()],
            "followed": self.followed,
            "patches": [
                item.outcome.as_json() | {"expected": item.listed.expected, "advice": _advice(item)}
                for item in self.patches
            ],
            "missing_imports": [name for name, there in self.plugin_imports.items() if not there],
            "problems": self.problems,
        }

    def as_text(self) -> str:
        moves = [(name, old or "-", new or "-") for name, (old, new) in self.moves.items()]
        verdicts = [
            (item.outcome.name, item.listed.expected or "-", item.outcome.verdict, item.outcome.reason)
            for item in self.patches
        ]
        notes = [f"{name}: its pin in `requires` no longer fits, so it moves too." for name in self.followed]
        notes += [f"{item.outcome.name}: {advice}" for item in self.patches if (advice := _advice(item))]
        if self.plugin_imports and all(self.plugin_imports.values()):
            notes.append(f"All {len(self.plugin_imports)} names that the plugin takes from vLLM exist.")
        parts = [
            table([("Package", "From", "To"), *moves]) if moves else "No pin moves.",
            table([("Patch", "Expected", "Verdict", "Reason"), *verdicts]) if verdicts else "",
            "\n".join(notes + [f"problem: {problem}" for problem in self.problems]),
        ]
        return "\n\n".join(filter(None, parts))


def try_bump(stack: Stack, texts: tuple[str, ...]) -> Bump:
    """Every check runs even if an earlier one fails, so that one run shows all the work that a bump needs."""
    pins = editing.parse_pins(texts)
    candidate = editing.with_pins(stack, pins)
    # A missing patch file is named before anything is downloaded.
    listed_patches(candidate)
    followed: list[str] = []
    try:
        lock_text, followed = _resolve(candidate, editing.movable(candidate, pins))
    except InputError:
        raise
    except SparkfleetError as error:
        lock_text, lock, lock_problems = "", {}, [str(error)]
        moves = _moves(_versions(stack, {}), _versions(candidate, {}))
    else:
        lock = parse_lock(lock_text)
        candidate = editing.with_pins(stack, _as_locked(stack, pins, lock))
        candidate = editing.with_requirements(candidate, {name: lock[name].version for name in followed})
        lock_problems = _unmoved(candidate, pins, lock)
        moves = _moves(_versions(stack, former_pins(stack)), _versions(candidate, lock))

    # With the new lock's hashes, the patches meet the very wheels that nodes will install.
    for name, source in candidate.sources.items():
        if source != stack.sources[name]:
            fetch(candidate, name, lock=lock)
    patches = plan_stack(candidate, lock=lock)
    problems = [problem for item in patches if (problem := _problem(stack, candidate, item))]
    plugin_imports = _plugin_imports(candidate, patches, lock)
    if missing := [name for name, there in plugin_imports.items() if not there]:
        problems.append(f"the plugin needs what this vLLM lacks: {', '.join(missing)}. Keep the current pin.")
    problems += lock_problems + stack_mistakes(candidate)
    return Bump(candidate, lock_text, moves, followed, patches, plugin_imports, problems)


def _resolve(stack: Stack, movable: list[str]) -> tuple[str, list[str]]:
    """The lock, and those of the `movable` pins that stood in the way and were moved."""
    try:
        return resolve(stack), []
    except SparkfleetError as error:
        required = re.findall(r"you\s+require\s+([\w-]+)", str(error))
        blocking = [name for name in movable if name in required]
        if not blocking:
            raise
    rest = [name for name in movable if name not in blocking]
    lock, followed = _resolve(editing.with_requirements(stack, dict.fromkeys(blocking)), rest)
    return lock, blocking + followed


def _as_locked(stack: Stack, pins: Mapping[str, str], lock: Mapping[str, Pin]) -> dict[str, str]:
    """The pins with each version spelled as its release is: 0.34 becomes 0.34.0."""
    spelled = dict(pins)
    for name, pin in pins.items():
        locked = lock.get(_distribution(stack, name))
        if locked and editing.is_same(pin, locked.version):
            spelled[name] = locked.version
    return spelled


def _unmoved(stack: Stack, pins: Mapping[str, str], lock: Mapping[str, Pin]) -> list[str]:
    """A bump is true only if the lock has what was asked for."""
    problems = []
    forks = [stack.distribution(name) for name, source in stack.sources.items() if source.git]
    for name, pin in pins.items():
        if _distribution(stack, name) in forks:
            continue
        locked = lock.get(_distribution(stack, name))
        if not locked or not Specifier(f"=={pin}").contains(locked.version, prereleases=True):
            problems.append(
                f"the lock would not have {name} {pin}: nothing on the nodes asks for it. "
                "Add it to requires, with no marker."
            )
    return problems


def _distribution(stack: Stack, name: str) -> str:
    try:
        return stack.distribution(name)
    except InputError:  # It is no source.
        return name


def _problem(stack: Stack, candidate: Stack, item: Planned) -> str:
    name, verdict = item.outcome.name, item.outcome.verdict
    source = item.listed.source
    # Only a move of its source can excuse a verdict that the stack does not expect.
    if not item.as_expected and candidate.sources[source] == stack.sources[source]:
        return refusal(candidate, item)
    if verdict is Verdict.CONFLICT:
        return f"{name} conflicts. Update the patch, take it out of the stack, or try another version."
    if verdict is Verdict.NOT_APPLICABLE and item.listed.expected in (Verdict.APPLIES, Verdict.APPLIED):
        return (
            f"{name} used to apply and is now not-applicable; its files may only have moved. "
            "Update the patch, or take it out of the stack if the feature is gone."
        )
    return ""


def _advice(item: Planned) -> str:
    if item.outcome.verdict is Verdict.NOT_NEEDED:
        return "this version does not need it, so the patch can go."
    if item.outcome.verdict is Verdict.APPLIED:
        return "this version already has its result, so the patch can go."
    return ""


def _plugin_imports(stack: Stack, patches: list[Planned], lock: Mapping[str, Pin]) -> dict[str, bool]:
    source = next((name for name in stack.sources if name.lower().partition("-")[0] == "vllm"), None)
    if source is None:
        return {}
    changes = changes_by_source(patches).get(source, {})
    tree = Overlay(
        open_tree(fetch(stack, source, lock=lock)), {path: edit.after for path, edit in changes.items()}
    )
    found = {name: imports.exists(tree, name) for name in sorted(imports.imported(_PLUGIN, "vllm"))}
    # An attribute of something that is missing says nothing new.
    return {name: there for name, there in found.items() if found.get(name.rpartition(".")[0], True)}


def _versions(stack: Stack, lock: dict[str, Pin]) -> dict[str, str]:
    """What nodes would install. For a release on the index, the lock has the last word."""
    versions = {name: pin.version for name, pin in lock.items()}
    for name, source in stack.sources.items():
        if not source.version or stack.distribution(name) not in versions:
            versions[stack.distribution(name)] = source.pin
    return versions


def _moves(old: dict[str, str], new: dict[str, str]) -> dict[str, tuple[str | None, str | None]]:
    pairs = {name: (old.get(name), new.get(name)) for name in sorted(old | new)}
    return {name: pair for name, pair in pairs.items() if not editing.is_same(*pair)}
