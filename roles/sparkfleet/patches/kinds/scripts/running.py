"""Runs a script once on a scratch copy, confined."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from sparkfleet.patches.confinement.job import Ending, Job, Unavailable
from sparkfleet.patches.confinement.runners import run_confined, run_unconfined
from sparkfleet.patches.kinds.scripts import container, environment, forms, fuzz, mounts, readable
from sparkfleet.patches.kinds.scripts.pretend.sparkfleet_pretend.view import VARIABLE, View
from sparkfleet.patches.tree.scratch import temporary_folder
from sparkfleet_runtime.errors import SparkfleetError

# Read from sparkfleet's own environment, which no stack can set.
ALLOWED_UNCONFINED = "SPARKFLEET_UNCONFINED_SCRIPTS"

_MOST_READ = 1 << 20


@dataclass(frozen=True)
class Call:
    """One way to run a script."""

    origin: Path  # As the operator named it: the script, or its folder.
    script: Path
    code: str  # Its own and its helpers', without comments.
    tree: Path  # The real one.
    subdir: str
    args: tuple[str, ...] | None  # With None, it gets its root.
    switches: Mapping[str, str]
    machine: str
    time_limit: float
    mounts: dict[str, str]
    kept: list[str]  # Paths in /tmp that mean what they say.
    shell_helpers: tuple[Path, ...]  # The shell scripts beside a Python script that it names.
    in_own_folder: bool = False  # It starts there, and not in its root.
    any_site: bool = True

    @property
    def is_shell(self) -> bool:
        return forms.language(self.script) != "python"

    @property
    def uses_shell(self) -> bool:
        return self.is_shell or bool(self.shell_helpers)


@dataclass(frozen=True)
class Run:
    view: View
    ending: Ending
    output: str
    notes: list[list[str]]
    patch_calls: list[fuzz.PatchCall]

    def noted(self, kind: str) -> list[list[str]]:
        return [words for first, *words in self.notes if first == kind]


def run(call: Call, copy: Path) -> Run:
    """`copy` is the scratch copy of the tree."""
    with temporary_folder() as private, ExitStack() as stack:
        view = _lay_out(call, private)
        stack.enter_context(container.mounted(view, copy))
        files = [path for path in readable.neighbours(call.script) if not path.is_relative_to(call.tree)]
        container.add_programs(view, call.code)
        container.add_files_by_name(view, call.code, call.script.parent, files)
        script = _in_copy(call.script, call.tree, Path(view.root))
        if script != call.script:
            stack.enter_context(container.prepared_in_place(view, _shell_files_in_tree(call, view, script)))
        elif call.uses_shell or call.in_own_folder:
            script = Path(view.top, "mods", script.parent.name, script.name)
            container.copy_own_folder(view, call.script, files, script.parent)
        job = _job(call, view, script, files, private)
        view, ending = _start(job, view, call.origin)
        return Run(
            view=view,
            ending=ending,
            output=_tail(Path(job.output)),
            notes=_notes(Path(view.notes)),
            patch_calls=fuzz.read_log(Path(view.patch_log)),
        )


def _shell_files_in_tree(call: Call, view: View, script: Path) -> list[Path]:
    """For a script that lies in the tree: the files in the copy that a shell will read."""
    if not call.is_shell:
        helpers = [_in_copy(helper, call.tree, Path(view.root)) for helper in call.shell_helpers]
        return [helper for helper in helpers if helper.is_relative_to(view.root)]
    if script.name.lower() == forms.ENTRY:
        return readable.neighbours(script) or [script]
    return [script]


def _lay_out(call: Call, private: Path) -> View:
    top = private / "container"
    folders = [private / "home", top / "tmp", top / "var/tmp", top / "mods"]
    for folder in folders:
        folder.mkdir(parents=True)
    notes = private / "notes"
    patch_log = private / "patch-log"
    for file in (notes, patch_log, private / "output"):
        file.touch()
    root = str(top) + container.place_of_tree(call.mounts)
    return View(
        machine=call.machine,
        top=str(top),
        root=root,
        mounts=call.mounts,
        any_site=call.any_site,
        kept=[*call.kept, *container.kept_in_tmp([private])],
        programs=str(private / "bin"),
        writable=[root, *map(str, folders), str(notes), str(patch_log)],
        notes=str(notes),
        patch_log=str(patch_log),
        supervised=sys.platform == "linux",
    )


def _job(call: Call, view: View, script: Path, files: list[Path], private: Path) -> Job:
    root = Path(view.root, call.subdir)
    folder = script.parent if call.in_own_folder else root
    installed = readable.installed()
    switches = {name: view.moved(value) for name, value in call.switches.items()}
    env = environment.complete(switches, view, folder, private / "home", installed)
    args = [str(root)] if call.args is None else [view.moved(word) for word in call.args]
    has_folder = readable.has_own_folder(call.script) and not call.script.is_relative_to(call.tree)
    return Job(
        command=[*_interpreter(script, env["PATH"]), str(script), *args],
        cwd=str(folder),
        env=env,
        time_limit=call.time_limit,
        output=str(private / "output"),
        writable=view.writable,
        readable=[*installed, view.top, view.programs, str(script), *map(str, files)],
        listable=[str(call.script.parent)] if has_folder else [],
        optional=sorted({str(script.parent), *readable.tried_by_python()} - {str(call.tree)}),
        watched=_other_places(call, view),
    )


def _interpreter(script: Path, search_path: str) -> list[str]:
    language = forms.language(script)
    if language == "python":
        return [sys.executable]
    shell = shutil.which(language, path=search_path + os.pathsep + os.defpath)
    if shell is None:
        raise SparkfleetError(f"{script.name} needs {language}, which this machine lacks. Install it.")
    return [shell, *forms.shell_options(script.read_bytes())]


def _start(job: Job, view: View, origin: Path) -> tuple[View, Ending]:
    try:
        return view, run_confined(_seeing(job, view))
    except Unavailable as lack:
        allowed = list(filter(None, os.environ.get(ALLOWED_UNCONFINED, "").split(os.pathsep)))
        if str(origin) not in [os.path.realpath(os.path.expanduser(path)) for path in allowed]:
            value = shlex.quote(os.pathsep.join([*allowed, str(origin)]))
            raise SparkfleetError(
                f"{origin} was not run, because it cannot be confined: {lack}. Unconfined, it can read, "
                f"change and send whatever you can. If you have read it and trust it, allow it with: "
                f"export {ALLOWED_UNCONFINED}={value}"
            ) from None
    view = replace(view, supervised=False)
    return view, run_unconfined(_seeing(job, view))


def _seeing(job: Job, view: View) -> Job:
    return replace(job, env=job.env | {VARIABLE: json.dumps(asdict(view))})


def _in_copy(script: Path, tree: Path, root: Path) -> Path:
    """One that lies in the tree may find its way from __file__, which must then lead to the copy."""
    if script.is_relative_to(tree):
        copy = root / script.relative_to(tree)
        if copy.is_file():
            return copy
    return script


def _other_places(call: Call, view: View) -> str:
    """A pattern for the tree's packages anywhere but in the copy, the script's folder and its own Python."""
    names = "|".join(map(re.escape, mounts.packages(Path(view.root))))
    if not names:
        return ""
    own = [*filter(os.path.isabs, sys.path), str(readable.PRETEND)]
    if readable.has_own_folder(call.script):
        own.append(str(call.script.parent))
    folders = "|".join(map(re.escape, own))
    return rf"^(?!({folders})/)/.*/((site|dist)-packages/({names})(/|$)|({names})/.*\.py$)"


def _tail(output: Path) -> str:
    with output.open("rb") as stream:
        stream.seek(max(0, output.stat().st_size - _MOST_READ))
        return stream.read().decode(errors="replace")


def _notes(file: Path) -> list[list[str]]:
    """A script can write there too, so a line may hold anything."""
    notes = []
    file.chmod(0o600)
    for line in _tail(file).splitlines():
        with suppress(ValueError, TypeError, RecursionError):
            kind, *words = map(str, json.loads(line))
            notes.append([kind, *words, "", ""][:3])
    return notes
