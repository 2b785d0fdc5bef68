"""An operator's unified diff. git applies it, to a copy of just the files that it names."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sparkfleet.patches.diff_text import Listing, listing, unlisted
from sparkfleet.patches.files import File, plain_mode, unix_lines, with_execute_bit
from sparkfleet.patches.git import git
from sparkfleet.patches.trees import Folder, Tree, check_path, is_source_path, put
from sparkfleet.patches.verdicts import Conflict, Proposal, Target, Verdict
from sparkfleet_runtime.errors import InputError

# Folders of a repository that its wheel does not carry.
_NOT_SHIPPED = {"tests", "test", "benchmarks", "eval", "examples", "docs", "doc"}
_NOT_SHIPPED |= {"csrc", "cmake", "docker", "requirements", "tools", ".buildkite", ".github"}
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".rs")
_DEEPEST_PREFIX = 10


@dataclass(frozen=True)
class _Attempt:
    files: dict[str, File | None]
    error: str = ""
    offset: int = 0  # in lines, from where the hunks say they belong


@dataclass(frozen=True)
class Diff:
    name: str
    origin: str
    text: bytes
    subdir: str = ""

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.subdir.encode() + b"\0" + self.text).hexdigest()

    def plan(self, target: Target) -> Proposal:
        return self.against(target.tree)

    def against(self, tree: Tree, undo: bool = False) -> Proposal:
        """With `undo`, an `applied` verdict comes with the files as they were before."""
        if self.subdir and not tree.has_folder(self.subdir):
            raise InputError(f"{tree.location} has no folder {self.subdir}, which {self.name} is to run in.")
        found = self._listing(tree)
        for path in found.paths:
            check_path(path)
        before = {path: tree.read(self._full(path)) for path in found.paths}
        left_out = [path for path in found.paths if not before[path] and self._lacks(tree, found, path)]
        before = {path: file for path, file in before.items() if path not in left_out}
        if not before:
            return self._nothing_left(tree, left_out)

        forward = self._attempt(found, before, left_out)
        backward = self._attempt(found, before, left_out, "--reverse")
        remark = _remark(left_out) + unlisted(self.text)
        # Repeated code can fit both ways. The way that fits nearer to the stated lines is the true one.
        if not backward.error and (forward.error or not forward.files or backward.offset < forward.offset):
            return Proposal(
                Verdict.APPLIED, f"its result is already there{remark}", backward.files if undo else {}
            )
        if not forward.error:
            moved = f", {forward.offset} lines from where they were made" if forward.offset else ""
            return Proposal(Verdict.APPLIES, f"all hunks fit{moved}{remark}", forward.files)
        if not any(before.values()) and not found.created.intersection(before):
            return Proposal(Verdict.NOT_APPLICABLE, f"the tree has no {_some(list(before))}{remark}")
        raise Conflict(forward.error + remark)

    def _full(self, path: str) -> str:
        return f"{self.subdir}/{path}" if self.subdir else path

    def _has_top(self, tree: Tree, path: str) -> bool:
        return "/" in path and is_source_path(path) and tree.has_folder(self._full(_top(path)))

    def _listing(self, tree: Tree) -> Listing:
        """At the depth (patch's -p) that makes the paths the tree's."""
        from_git = re.search(rb"^diff --git ", self.text, re.MULTILINE)
        prefixed = re.search(rb'^(?:diff --git "?\w/\S+ "?\w/|\+\+\+ "?b/)', self.text, re.MULTILINE)
        depths = [1] if from_git and prefixed else [1, 0] if prefixed else [0, *range(1, _DEEPEST_PREFIX)]
        candidates: list[Listing] = []
        with TemporaryDirectory(prefix="sparkfleet-diff-") as folder:
            for strip in depths:
                try:
                    found = listing(Path(folder), self.name, self.text, strip)
                except InputError:
                    if not candidates:
                        raise
                    break
                # Past the first folder, a bare file name matches too easily.
                telling = [p for p in found.paths if is_source_path(p) and (strip < 2 or "/" in p)]
                if any(tree.read(self._full(path)) for path in telling if path not in found.created):
                    return found
                candidates.append(found)
        rooted = (found for found in candidates if any(self._has_top(tree, path) for path in found.paths))
        return next(rooted, candidates[0])

    def _lacks(self, tree: Tree, found: Listing, path: str) -> bool:
        """Whether a missing file belongs to a part of the repository that this tree does not carry."""
        if self._has_top(tree, path):
            return _top(path) in _NOT_SHIPPED and path not in found.created
        top = _top(path)
        beside = [other for other in found.paths if _top(other) == top]
        # New modules with no __init__.py are meant for a package that should be here already.
        adds_modules = any(other != top and other.endswith(".py") for other in beside)
        is_whole = found.created.issuperset(beside) and (not adds_modules or f"{top}/__init__.py" in beside)
        return top in _NOT_SHIPPED or not is_whole

    def _nothing_left(self, tree: Tree, left_out: list[str]) -> Proposal:
        packages = sorted({_top(path) for path in left_out} - _NOT_SHIPPED)
        if packages:
            raise InputError(
                f"{tree.location} does not hold {_some(packages)}, which {self.name} changes. "
                "Give the folder that holds the package, or name the subfolder that the paths start from."
            )
        return Proposal(Verdict.NOT_APPLICABLE, f"nothing of it is in this tree{_remark(left_out)}")

    def _attempt(
        self, found: Listing, before: dict[str, File | None], skip: list[str], *flags: str
    ) -> _Attempt:
        flags += (
            f"-p{found.strip}",
            *("--exclude=" + re.sub(r"[][*?\\]", r"\\\g<0>", path) for path in skip),
        )
        attempt = self._apply(self.text, before, flags)
        unix = {
            path: file and replace(file, content=unix_lines(file.content)) for path, file in before.items()
        }
        if attempt.error and (unix != before or b"\r\n" in self.text):
            return self._apply(self.text.replace(b"\r\n", b"\n"), unix, flags)
        return attempt

    def _apply(self, text: bytes, before: dict[str, File | None], flags: tuple[str, ...]) -> _Attempt:
        with TemporaryDirectory(prefix="sparkfleet-diff-") as name:
            folder = Path(name)
            for path, file in before.items():
                put(folder, path, file)
            done = git(folder, "apply", "--verbose", "--whitespace=nowarn", *flags, stdin=text, check=False)
            said = done.stderr.decode(errors="replace")
            if done.returncode:
                return _Attempt({}, _explain(said))
            after = {path: _with_mode(Folder(folder).read(path), file) for path, file in before.items()}
        files = {self._full(path): file for path, file in after.items() if file != before[path]}
        return _Attempt(files, offset=sum(map(int, re.findall(r"\(offset -?(\d+) line", said))))


def _with_mode(new: File | None, old: File | None) -> File | None:
    return new and replace(new, mode=with_execute_bit(old.mode, new.mode) if old else plain_mode(new.mode))


def _top(path: str) -> str:
    return path.partition("/")[0]


def _some(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _remark(left_out: list[str]) -> str:
    if not left_out:
        return ""
    compiled = any(path.endswith(_COMPILED) for path in left_out)
    warning = " (so the compiled code stays as it is: pin a git source to change it)" if compiled else ""
    return f"; left out, as the tree lacks them: {_some(left_out)}{warning}"


def _explain(said: str) -> str:
    errors = re.findall(
        r"^(?:error|fatal): (?!while searching)(?!.*patch does not apply$)(.*)", said, re.MULTILINE
    )
    errors = [re.sub(r"patch failed: (.*):(\d+)", r"\1: the hunk at line \2 does not fit", e) for e in errors]
    return "; ".join(errors).replace(" in working directory", "") or said.strip() or "git refused it"
