"""Finds the way in which a script wants to be run. Each attempt starts from the unchanged tree."""

import re
from dataclasses import dataclass, replace

from sparkfleet.patches.kinds.scripts import reasons, results, running
from sparkfleet.patches.kinds.scripts.results import Files
from sparkfleet.patches.kinds.scripts.running import Call
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.verdicts import Target

_READS_ARGUMENTS = re.compile(r"argv|argparse|optparse|\b(click|typer|fire)\b|\$\{?[1@#*]")
_LOOKS_ITSELF = re.compile(r"\.__(file|path)__|find_spec|getsitepackages|sysconfig|locate_file|-packages")
_WRONG_ARGUMENTS = re.compile(
    r"usage|IndexError|values to unpack|(unknown|unrecognized|unexpected) (extra )?(arg|option)"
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

    @property
    def applies(self) -> bool:
        return bool(self.files) and not self.failure


def with_fitting_arguments(call: Call, target: Target) -> Attempt:
    """A script that can find the package alone gets no argument, as in its recipe. Another gets its root."""
    finds_it = call.mounts or _LOOKS_ITSELF.search(call.code)
    bare = replace(call, args=())
    rooted = replace(call, args=None)
    starts_bare = call.is_shell or (finds_it and not call.subdir)
    calls = [bare, rooted] if starts_bare else [rooted, bare]
    first = as_given(calls[0], target)
    if first.files or first.final or not _READS_ARGUMENTS.search(call.code):
        return first
    if first.mounts and not first.misused:
        # It has seen the tree. The root, taken for a file or for the package, could only mislead it.
        return first
    second = as_given(calls[1], target)
    if second.applies or (first.misused and not second.misused):
        return second
    return first


def as_given(call: Call, target: Target) -> Attempt:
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
            if call.is_shell or mounts:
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
    )
