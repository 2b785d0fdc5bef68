"""Makes a change set of what a script left in its copy, or finds that it is not whole."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

from sparkfleet.patches.kinds.scripts import forms, mounts
from sparkfleet.patches.kinds.scripts.pretend.sparkfleet_pretend.view import ABSENT, MISFIT, USED
from sparkfleet.patches.kinds.scripts.running import Call, Run
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File
from sparkfleet.patches.tree.views import Tree

Files = dict[str, File | None]

_BACKUP = re.compile(r"(.+?\.\w+?)(~|[._-](?:orig|bak|backup|old|pre)(?:[._-][^/]*|inal|\d*))")
# What a shell and its tools print when a step fails. Without `set -e`, the script goes on.
_FAILED_STEP = re.compile(
    r"^(?:(?:sed|cp|mv|install|cat|awk|perl|tee): (?!warning).*|.*: (?:command )?not found"
    r"|.*: (?:line )?\d+: .*(?:No such file.*|can't cd.*|cannot open.*|Permission denied)|.*can't open file.*"
    r"|(?:ba)?sh: .*: No such file.*"
    r"|Traceback \(most recent call last\):\n(?: .*\n)+(?!ModuleNotFound|.*_Unfinished)\S.*)$",
    re.M,
)
_NO_PACKAGES = ("tests", "docs", "examples", "benchmarks", "csrc", "__pycache__")


def mounts_used(call: Call, run: Run) -> list[str]:
    """Python notes each that it goes to. Of a shell, only the text tells."""
    named = list(call.mounts) if call.uses_shell else []
    return list(dict.fromkeys([*named, *(mount for mount, _ in run.noted(USED))]))


def check_whole(call: Call, run: Run, tree: Tree, files: Files) -> None:
    """Raises Conflict for a script that went on after a step had failed."""
    for path, fingerprint in run.noted(MISFIT):
        if not path:
            raise Conflict(
                "a diff that the script applies names no file of this tree, and the script went on"
            )
        file = files[path] if path in files else tree.read(path)
        # The script may have had another diff, or another way, for that file.
        if (file.sha256 if file else "") == fingerprint:
            raise Conflict(f"a diff that the script applies does not fit {path}, and the script went on")
    if not call.uses_shell:
        return
    output = "\n".join(line[:500] for line in run.output.splitlines())
    for step in _FAILED_STEP.finditer(output):
        line = step[0].splitlines()[-1]
        if not line.endswith("not found") or re.search(r": (line )?\d+: |command not found", line):
            raise Conflict(f"a step failed, and the script went on: {line:.300}")


def check_packages(call: Call, run: Run, tree: Tree, files: Files) -> None:
    """A container has all packages in one folder. A script for two of them would do half of its work here."""
    present = {*tree.names(), *(path.partition("/")[0] for path in files), *_NO_PACKAGES}
    words = set(re.findall(r"\w+", call.code))
    sought = [name for name, _ in run.noted(ABSENT) if name in words]
    if call.uses_shell:
        sought += re.findall(r"(?:site|dist)-packages/([a-z_]\w*)/", mounts.expanded(call.code))
    for name in sought:
        if name not in present:
            raise Conflict(
                f"the script works on {name}, which this tree does not hold. "
                "Make one script for each package, or give it the folder that holds them all"
            )


def without_leftovers(tree: Tree, files: Mapping[str, File | None]) -> Files:
    """Without the backups and rejects that tools leave. The journal keeps the originals."""
    kept = dict(files)
    for path, file in files.items():
        if file and tree.read(path) is None and _is_leftover(tree, files, path, file):
            del kept[path]
    return kept


def _is_leftover(tree: Tree, files: Mapping[str, File | None], path: str, file: File) -> bool:
    if path.endswith((".rej", ".pyc")):
        return path.endswith(".rej") or tree.read(path[:-1]) is not None
    named = _BACKUP.fullmatch(path)
    original, suffix = named.groups() if named else os.path.splitext(path)
    before = tree.read(original)
    if before is None or not (named or before.content == file.content):
        return False
    after = files.get(original, before)
    # A file that was renamed is no backup, and nor is one that the new code reads.
    return after is not None and after.content.count(suffix.encode()) <= before.content.count(suffix.encode())


def without_scratch(call: Call, run: Run, tree: Tree, files: Files) -> Files:
    """With the paths that the script's text had. Code that relies on the tree's place is a conflict."""
    view = run.view
    named = mounts_used(call, run)
    places = [view.root, f"{view.top}/mods"]
    for mount in named:
        if os.path.normpath(os.path.join(call.tree, call.mounts.get(mount, ""))) != mount:
            places.append(mount)
    if view.root.removeprefix(view.top) in named:
        places.remove(view.root)
    names = {*tree.names(), *(path.partition("/")[0] for path in files)}
    restored = dict(files)
    for path, file in files.items():
        if file is None:
            continue
        content = file.content.replace(view.top.encode(), b"")
        restored[path] = replace(file, content=content)
        if os.path.dirname(view.top).encode() in content:
            raise Conflict(
                f"the script wrote a temporary path into {path}, which the real tree would not have"
            )
        for place in places:
            # Only a path that the script itself has named can be meant for another package.
            ours = names if place in named and place.endswith("-packages") else None
            if _uses(path, file, place, ours) > _uses(path, tree.read(path), place, ours):
                raise Conflict(
                    f"the script wrote its root's path into {path}, which would be wrong in the real tree. "
                    "Have that code find its place from __file__"
                )
    return restored


def _uses(path: str, file: File | None, place: str, names: set[str] | None) -> int:
    """How often the file's code names the place, or one of these names in it. Comments do no harm."""
    if file is None or place.encode() not in file.content or path.endswith((".md", ".rst")):
        return 0
    text = forms.strings(file.content) if path.endswith(".py") else file.content.decode(errors="replace")
    code = re.sub(r"(?m)^\s*(#|//).*", "", text)
    below = re.findall(rf"{re.escape(place)}(?![\w-])(?:/([\w.-]+))?", code)
    return len([name for name in below if names is None or not name or name in names])
