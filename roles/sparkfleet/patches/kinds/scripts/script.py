"""An operator's script. It runs confined on a scratch copy, and what it changed is its change set."""

import hashlib
import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sparkfleet.patches.kinds.diffs.acceptance import Acceptance
from sparkfleet.patches.kinds.options import TIME_LIMIT, Options
from sparkfleet.patches.kinds.scripts import attempts, container, forms, fuzz, mounts, readable
from sparkfleet.patches.kinds.scripts.running import Call
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import unix_lines
from sparkfleet.patches.verdicts import Proposal, Target, Verdict
from sparkfleet_runtime.errors import InputError

_LARGEST_HASHED = 16 << 20


def is_script(path: Path) -> bool:
    """A Python or shell script, or a folder with a run.sh."""
    return forms.entry(path) is not None


@dataclass(frozen=True)
class Script:
    name: str
    origin: str
    text: bytes
    subdir: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    time_limit: float = TIME_LIMIT
    withheld: tuple[str, ...] = ()  # variables that it reads, and that are set but not in `env`
    args: tuple[str, ...] | None = None
    entry: str = ""  # The name of the run.sh, if the origin is a folder.
    accept: tuple[str, ...] = ()  # It is no part of the digest, since it changes no result.

    @classmethod
    def load(cls, name: str, path: Path, options: Options) -> "Script":
        file = forms.entry(path) or path
        if file.stat().st_size > forms.LARGEST_TEXT:
            raise InputError(f"{file} is larger than {forms.LARGEST_TEXT >> 20} MiB, which no script is.")
        return cls(
            name=name,
            origin=str(path.resolve()),
            text=file.read_bytes(),
            subdir=options.subdir,
            env=options.env,
            time_limit=options.time_limit,
            args=None if options.args is None else tuple(options.args),
            entry=file.name if path.is_dir() else "",
            accept=tuple(options.accept),
        )

    @property
    def file(self) -> Path:
        return Path(self.origin, self.entry)

    @property
    def version(self) -> str:
        """What a journal knows it by, whatever its switches."""
        text = forms.clean(self.text) if self._is_shell else unix_lines(self.text)
        if self._is_mod:
            # Many folders have the same run.sh, and differ only in the files beside it.
            text += json.dumps(self._hashes).encode()
        return hashlib.sha256(self.subdir.encode() + b"\0" + text).hexdigest()

    @cached_property
    def digest(self) -> str:
        """With other switches, arguments or helpers, the same text is another patch."""
        inputs: list[object] = [self.version, sorted(self.env.items()), self._hashes]
        if self.args is not None:
            inputs.append(self.args)
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()

    @property
    def source(self) -> str:
        """Its text and that of the scripts and modules beside it that it names."""
        return "\n".join(self._sources)

    @cached_property
    def _sources(self) -> list[str]:
        texts = [self.text]
        for path in self._helpers:
            is_near = path.parent == self.file.parent
            if self._is_shell:
                is_code = path.suffix in (".sh", ".bash") or (is_near and bool(forms.language(path)))
            else:
                is_code = (is_near and path.suffix == ".py") or path in self._shell_helpers
            if is_code and path.stat().st_size <= forms.LARGEST_TEXT:
                texts.append(path.read_bytes())
        return [forms.clean(text).decode(errors="replace") for text in texts]

    @cached_property
    def _shell_helpers(self) -> tuple[Path, ...]:
        """The shell scripts beside a Python script that it names in its code."""
        if self._is_shell:
            return ()
        strings = forms.strings(self.text)
        words = set(re.findall(r"[\w.+-]+", strings))
        helpers = []
        for path in self._helpers:
            is_named = path.name in words or forms.names_by_pattern(strings, path.name)
            if is_named and forms.language(path) in ("bash", "sh"):
                helpers.append(path)
        return tuple(helpers)

    @cached_property
    def _is_shell(self) -> bool:
        return forms.language(self.file) != "python"

    @property
    def _is_mod(self) -> bool:
        return self.file.name.lower() == forms.ENTRY

    @cached_property
    def _hashes(self) -> dict[str, str]:
        return {str(path.relative_to(self.file.parent)): _fingerprint(path) for path in self._helpers}

    @cached_property
    def _helpers(self) -> list[Path]:
        """The files beside it that it names, or that lie in a folder that it names. A run.sh has them all."""
        text = self.text.decode(errors="replace")
        words = set(re.findall(r"\w+", text))
        helpers = []
        for path in readable.neighbours(self.file):
            top = Path(path.relative_to(self.file.parent).parts[0])
            if self._is_mod:
                is_named = top.suffix.lower() != ".md"
            elif words.issuperset(re.findall(r"\w+", top.stem)):
                is_named = True
            else:
                # In Python, *.py is a pattern for the package's files.
                by_pattern = self._is_shell or top.suffix.lower() in (".sh", *forms.DIFF_SUFFIXES)
                is_named = by_pattern and forms.names_by_pattern(text, top.name)
            if is_named and path != self.file:
                helpers.append(path)
        return helpers

    def plan(self, target: Target) -> Proposal:
        attempt = self.run(target)
        said = f": {attempt.said}" if attempt.said else ""
        if not attempt.files:
            # Scripts skip for many reasons and exit with 0 for all of them, so this cannot count as applied.
            return Proposal(Verdict.NOT_APPLICABLE, f"the script changed nothing{said}")
        reason = "the script ran"
        if attempt.doubts:
            acceptance = Acceptance(self.version.encode(), self.accept)
            placement_id = fuzz.accepted_id(attempt.doubts, target.tree, attempt.files, acceptance)
            reason += f", and its hunks land where that was accepted ({placement_id})"
        return Proposal(Verdict.APPLIES, reason + said, attempt.files)

    def run(self, target: Target) -> attempts.Attempt:
        """What it does to the tree, whether or not its fuzz is accepted. Raises Conflict if it fails."""
        tree = target.tree
        if self.subdir and not tree.has_folder(self.subdir):
            raise InputError(f"{tree.location} has no folder {self.subdir}, which {self.name} is to run in.")
        if self.withheld:
            name = self.withheld[0]
            raise InputError(
                f"{self.name} reads {name}, whose value could be a secret. "
                f"Pass it on with --env {name}, or unset it."
            )
        root = target.scratch.checkout()
        if next(root.rglob("*.py"), None) is None:
            raise InputError(
                f"{tree.location} holds no Python package. Give the folder that holds the package."
            )
        if self.entry and not readable.has_own_folder(self.file):
            raise InputError(
                f"{self.origin} is a home, a lab or an inventory, whose files are closed to scripts. "
                f"Put {self.entry} and its files in a folder of their own."
            )
        attempt = attempts.best(self._call(target, root), target, root)
        if attempt.failure:
            raise Conflict(attempt.failure)
        return attempt

    def _call(self, target: Target, root: Path) -> Call:
        switches = [f"{name}={value}" for name, value in self.env.items()]
        code = "\n".join([*(self.args or ()), *switches, *map(forms.code, self._sources)])
        diffs = []
        for path in self._helpers:
            if path.suffix.lower() in forms.DIFF_SUFFIXES and path.stat().st_size <= forms.LARGEST_TEXT:
                diffs.append(forms.clean(path.read_bytes()).decode(errors="replace"))
        real = [target.tree.location, self.file, readable.PRETEND, Path(sys.prefix), Path(sys.base_prefix)]
        kept = container.kept_in_tmp(real)
        found = mounts.find(code, "\n".join(diffs), root, kept)
        kept += container.quoted_by_tree(code, root)
        return Call(
            origin=Path(self.origin),
            script=self.file,
            code=code,
            tree=target.tree.location,
            subdir=self.subdir,
            args=self.args,
            switches=self.env,
            machine=target.machine,
            time_limit=self.time_limit,
            mounts=found,
            kept=kept,
            shell_helpers=self._shell_helpers,
        )


def _fingerprint(path: Path) -> str:
    found = path.stat()
    if found.st_size > _LARGEST_HASHED:
        return f"{found.st_size} {found.st_mtime_ns}"
    return hashlib.sha256(path.read_bytes()).hexdigest()
