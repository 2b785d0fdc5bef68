"""Tries a stack with other pins before anything depends on them. It touches no host."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from sparkfleet.patches import imports, stack_edit
from sparkfleet.patches.report import table
from sparkfleet.patches.stacks import Planned, changes_by_source, plan_stack
from sparkfleet.patches.trees import Overlay, open_tree
from sparkfleet.patches.verdicts import Verdict
from sparkfleet.release.archives import fetch
from sparkfleet.release.locking import resolve
from sparkfleet.site.lock import Pin, parse_lock, read_lock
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

    def write(self) -> None:
        # A deploy refuses any other verdict than the expected one, so the expectations move too.
        listed = enumerate(self.patches[: len(self.candidate.patches)])
        expected = {place: item.outcome.verdict.value for place, item in listed if not item.as_expected}
        stack_edit.write(self.candidate, self.lock, expected)

    def as_json(self) -> dict[str, object]:
        return {
            "ok": not self.problems,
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


def try_bump(stack: Stack, pins: tuple[str, ...]) -> Bump:
    """Every check runs even if an earlier one fails, so that one run shows all the work that a bump needs."""
    candidate = stack_edit.with_pins(stack, pins)
    for name, source in candidate.sources.items():
        if source != stack.sources[name]:
            fetch(candidate, name)
    patches = plan_stack(candidate)
    problems = [problem for item in patches if (problem := _problem(item))]
    plugin_imports = _plugin_imports(candidate, patches)
    if missing := [name for name, there in plugin_imports.items() if not there]:
        problems.append(f"the plugin needs what this vLLM lacks: {', '.join(missing)}. Keep the current pin.")
    try:
        candidate, lock, followed = _resolve(candidate, stack_edit.movable(candidate, pins))
        moves = _moves(_versions(stack, _locked(stack)), _versions(candidate, parse_lock(lock)))
    except InputError:
        raise
    except SparkfleetError as error:
        problems.append(str(error))
        lock, followed, moves = "", [], _moves(_versions(stack, {}), _versions(candidate, {}))
    return Bump(candidate, lock, moves, followed, patches, plugin_imports, problems)


def _resolve(stack: Stack, movable: list[str]) -> tuple[Stack, str, list[str]]:
    """The stack, its lock, and those of the `movable` pins that stood in the way and were moved."""
    try:
        return stack, resolve(stack), []
    except SparkfleetError as error:
        blocking = [name for name in movable if f"you require {name}" in " ".join(str(error).split())]
        if not blocking:
            raise
    rest = [name for name in movable if name not in blocking]
    stack, lock, followed = _resolve(stack_edit.with_requirements(stack, dict.fromkeys(blocking)), rest)
    versions = {name: pin.version for name, pin in parse_lock(lock).items() if name in blocking}
    return stack_edit.with_requirements(stack, versions), lock, blocking + followed


def _problem(item: Planned) -> str:
    name, verdict = item.outcome.name, item.outcome.verdict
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


def _plugin_imports(stack: Stack, patches: list[Planned]) -> dict[str, bool]:
    source = next((name for name in stack.sources if name.lower().partition("-")[0] == "vllm"), None)
    if source is None:
        return {}
    changes = changes_by_source(patches).get(source, {})
    tree = Overlay(open_tree(fetch(stack, source)), {path: edit.after for path, edit in changes.items()})
    found = {name: imports.exists(tree, name) for name in sorted(imports.imported(_PLUGIN, "vllm"))}
    # An attribute of something that is missing says nothing new.
    return {name: there for name, there in found.items() if found.get(name.rpartition(".")[0], True)}


def _locked(stack: Stack) -> dict[str, Pin]:
    return read_lock(stack) if stack.lock_path.exists() else {}


def _versions(stack: Stack, lock: dict[str, Pin]) -> dict[str, str]:
    sources = {stack.distribution(name): source.pin for name, source in stack.sources.items()}
    return {name: pin.version for name, pin in lock.items()} | sources


def _moves(old: dict[str, str], new: dict[str, str]) -> dict[str, tuple[str | None, str | None]]:
    return {
        name: (old.get(name), new.get(name)) for name in sorted(old | new) if old.get(name) != new.get(name)
    }
