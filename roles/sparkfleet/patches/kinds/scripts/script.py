"""An operator's Python script. It runs confined on a scratch copy, and what it changed is its change set."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sparkfleet.patches.kinds.options import TIME_LIMIT, Options
from sparkfleet.patches.kinds.scripts import readable, running
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import unix_lines
from sparkfleet.patches.verdicts import Proposal, Target, Verdict
from sparkfleet_runtime.errors import InputError

_LARGEST_HASHED = 16 << 20


def is_script(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".py"


@dataclass(frozen=True)
class Script:
    name: str
    origin: str
    text: bytes
    subdir: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    time_limit: float = TIME_LIMIT
    withheld: tuple[str, ...] = ()  # variables that it reads, and that are set but not in `env`

    @classmethod
    def load(cls, name: str, path: Path, options: Options) -> "Script":
        origin = str(path.resolve())
        return cls(name, origin, path.read_bytes(), options.subdir, options.env, options.time_limit)

    @property
    def version(self) -> str:
        """What a journal knows it by, whatever its switches."""
        return hashlib.sha256(self.subdir.encode() + b"\0" + unix_lines(self.text)).hexdigest()

    @cached_property
    def digest(self) -> str:
        """With other switches or other helpers, the same text is another patch."""
        hashes = {}
        for path in self._helpers:
            name = str(path.relative_to(Path(self.origin).parent))
            hashes[name] = _fingerprint(path)
        inputs = [self.version, sorted(self.env.items()), hashes]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()

    @property
    def source(self) -> str:
        """Its text and that of the modules beside it that it names."""
        texts = [self.text]
        for path in self._helpers:
            if path.suffix == ".py" and path.parent == Path(self.origin).parent:
                texts.append(path.read_bytes())
        return b"\n".join(texts).decode(errors="replace")

    @cached_property
    def _helpers(self) -> list[Path]:
        """The files beside it that it names, or that lie in a folder that it names."""
        script = Path(self.origin)
        words = set(re.findall(r"\w+", self.text.decode(errors="replace")))
        helpers = []
        for path in readable.neighbours(script):
            top = Path(path.relative_to(script.parent).parts[0])
            if path != script and words.issuperset(re.findall(r"\w+", top.stem)):
                helpers.append(path)
        return helpers

    def plan(self, target: Target) -> Proposal:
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
        result = running.run(
            Path(self.origin), tree.location, root, self.subdir, self.env, target.machine, self.time_limit
        )
        try:
            if result.failure:
                raise Conflict(result.failure)
            files = target.scratch.changes()
        except Conflict:
            target.scratch.discard()
            raise
        said = f": {result.said}" if result.said else ""
        if files:
            return Proposal(Verdict.APPLIES, f"the script ran{said}", files)
        if result.astray:
            raise Conflict(result.astray)
        # Scripts skip for many reasons and exit with 0 for all of them, so this cannot count as applied.
        return Proposal(Verdict.NOT_APPLICABLE, f"the script changed nothing{said}")


def _fingerprint(path: Path) -> str:
    found = path.stat()
    if found.st_size > _LARGEST_HASHED:
        return f"{found.st_size} {found.st_mtime_ns}"
    return hashlib.sha256(path.read_bytes()).hexdigest()
