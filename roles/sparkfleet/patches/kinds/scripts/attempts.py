"""Finds the way in which a script wants to be run. Each attempt starts from the unchanged tree."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from sparkfleet.patches.kinds.scripts import forms, fuzz, readable, reasons, results, running
from sparkfleet.patches.kinds.scripts.pretend.sparkfleet_pretend.view import MISFIT
from sparkfleet.patches.kinds.scripts.results import Files
from sparkfleet.patches.kinds.scripts.running import Call
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.verdicts import Target

_READS_ARGUMENTS = re.compile(r"argv|argparse|optparse|\b(click|typer|fire)\b|\$\{?[1@#*]")
_LOOKS_ITSELF = re.compile(r"\.__(file|path)__|find_spec|getsitepackages|sysconfig|locate_file|-packages")
_KNOWS_ITS_FOLDER = re.compile(r"(?<!\.)\b__file__|argv\[0\]")
_GIVE_ARGUMENTS = "It was tried with its root and with no argument. Give its own with `args` or --arg"
_WRONG_ARGUMENTS = re.compile(
    r"usage|IndexError|Is a directory|values to unpack"
    r"|(unknown|unrecognized|unexpected) (extra )?(arg|option)"
    r"|\b1: (unbound|parameter)|line \d+: 1: ",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Attempt:
    files: Files
    said: str  # The script's last words.
    failure: str  # Why its changes do not count, if they do not.
    final: bool  # Other arguments would not help.
    misused: bool  # It complained of its arguments.
    mounts: list[str]  # The container paths by which it reached the tree.
    reached_the_tree: bool  # By those, or in any other way that left a trace.
    doubts: fuzz.Doubts  # The hunks that it placed with fuzz.

    @property
    def applies(self) -> bool:
        return bool(self.files) and not self.failure


def best(call: Call, target: Target, root: Path) -> Attempt:
    """The attempt that applies or, if none does, the one that says most about why. `root` is the copy."""
    calls = _in_each_folder(call, root)
    first = _with_fitting_arguments(calls[0], target)
    if len(calls) == 1 or first.applies or first.final:
        return first
    if calls[0].in_own_folder and first.reached_the_tree:
        # Without its files it might skip the step that has failed, and seem to apply.
        return first
    second = _with_fitting_arguments(calls[1], target)
    if second.applies or _lacked_its_file(first, call):
        return second
    return first


def _in_each_folder(call: Call, root: Path) -> list[Call]:
    """Recipes start a script in its own folder. One that needs nothing there works on the tree around it."""
    at_home = replace(call, in_own_folder=True)
    if call.subdir:
        return [call]
    if call.script.name.lower() == forms.ENTRY and call.mounts:
        return [at_home]

    names = _names_beside(call)
    if not call.mounts or not call.is_shell:
        # A folder beside it may be named like the package, which it may have no other way to reach.
        names -= set(os.listdir(root))
    source = call.script.read_bytes()
    text = forms.clean(source).decode(errors="replace") if call.is_shell else forms.strings(source)
    if not forms.names_from_its_folder(text, names):
        return [call]
    if call.is_shell:
        return [at_home]
    # A Python script may join such a name to any folder, so its text cannot settle this.
    if _finds_the_package(call) and not _KNOWS_ITS_FOLDER.search(call.code):
        return [at_home, call]
    return [call, at_home]


def _names_beside(call: Call) -> set[str]:
    folder = call.script.parent
    names = set()
    for file in readable.neighbours(call.script):
        name = file.relative_to(folder).parts[0]
        # The tree itself may lie beside the script.
        if file != call.script and not call.tree.is_relative_to(folder / name):
            names.add(name)
    return names


def _lacked_its_file(attempt: Attempt, call: Call) -> bool:
    """Whether it failed for want of a file that lies beside it, which says nothing about the tree."""
    words = set(re.findall(r"[\w.+-]+", attempt.failure))
    return "No such file" in attempt.failure and not words.isdisjoint(_names_beside(call))


def _finds_the_package(call: Call) -> bool:
    return bool(call.mounts or _LOOKS_ITSELF.search(call.code))


def _with_fitting_arguments(call: Call, target: Target) -> Attempt:
    """A script that can find the package alone gets no argument, as in its recipe. Another gets its root."""
    if call.args is not None:
        return _at_one_place(call, target)
    calls = [replace(call, args=()), call]
    starts_bare = call.is_shell or (_finds_the_package(call) and not call.subdir)
    if not starts_bare:
        calls.reverse()
    first = _at_one_place(calls[0], target)
    if first.files or first.final or not _READS_ARGUMENTS.search(call.code):
        return first
    if first.mounts and not first.misused:
        # It has seen the tree. The root, taken for a file or for the package, could only mislead it.
        return first
    second = _at_one_place(calls[1], target)
    if second.applies or (first.misused and not second.misused):
        return second
    if first.failure and first.misused:
        return replace(first, failure=f"{first.failure.rstrip('.')}. {_GIVE_ARGUMENTS}")
    return first


def _at_one_place(call: Call, target: Target) -> Attempt:
    """A script may patch each of several places that exists, and here they are all the same tree."""
    everywhere = _attempt(call, target)
    if len(everywhere.mounts) < 2 or everywhere.final:
        return everywhere
    target.scratch.discard()
    mount = everywhere.mounts[0]
    once = _attempt(replace(call, mounts={mount: call.mounts.get(mount, "")}, any_site=False), target)
    if once.applies and once.files.keys() >= everywhere.files.keys():
        return once
    return everywhere


def _attempt(call: Call, target: Target) -> Attempt:
    try:
        run = running.run(call, target.scratch.checkout())
    except Conflict:
        target.scratch.discard()
        raise
    refusal = reasons.refusal(call, run)
    failure = refusal or reasons.bad_exit(call, run)
    mounts = results.mounts_used(call, run)
    files: Files = {}
    try:
        files = target.scratch.changes()
        if not failure:
            results.check_whole(call, run, target.tree, files)
            if call.uses_shell or mounts:
                files = results.without_leftovers(target.tree, files)
            files = results.without_scratch(call, run, target.tree, files)
            results.check_packages(call, run, target.tree, files)
    except Conflict as conflict:
        failure = failure or str(conflict)
        target.scratch.discard()
    if failure and files:
        target.scratch.discard()
    if call.any_site and not refusal:
        failure = "; ".join(filter(None, [failure, reasons.astray(run, files)]))
    return Attempt(
        files=files,
        said=reasons.printable(reasons.last_words(run), run),
        failure=reasons.printable(failure, run),
        final=bool(refusal) or run.ending.status is None,
        misused=_WRONG_ARGUMENTS.search(run.output[-4096:]) is not None,
        mounts=mounts,
        reached_the_tree=bool(files or mounts or run.noted(MISFIT)),
        doubts=fuzz.find_doubts(run.patch_calls, target.tree, files),
    )
