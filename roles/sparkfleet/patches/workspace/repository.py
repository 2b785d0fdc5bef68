"""The git repository of a workspace."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkfleet.patches.tree.files import ChangeSet, Edit, File, plain_mode
from sparkfleet.patches.tree.git import git, init
from sparkfleet_runtime.errors import InputError, SparkfleetError

BRANCH = "patches"
UPSTREAM = "upstream"

_SETTINGS = {
    "core.autocrlf": "false",
    "merge.conflictStyle": "diff3",
    "merge.directoryRenames": "false",
    # At git's usual level, compressing is most of the time that importing a vLLM takes.
    "pack.compression": "1",
}
# The source's own .gitattributes must not convert files, or a saved diff would not fit the archive.
_ATTRIBUTES = "* -text -ident -filter -working-tree-encoding\n"
# A hidden file, such as .env, may hold a secret that the operator's own git settings would ignore.
_EXCLUDED = ".*\n__pycache__/\n*.pyc\n*.orig\n*.rej\n*~\n"
_UNATTENDED = ("user.name=sparkfleet", "user.email=", "core.editor=true")
_START = "Before the patches"
_TODO = ".git/sparkfleet-todo"
_SCRATCH = "refs/sparkfleet/import"
_MODES = {"100644": 0o644, "100755": 0o755}
_MARKER = re.compile(rb"^(<{7}|>{7}) ", re.MULTILINE)


@dataclass(frozen=True)
class Commit:
    id: str
    message: str
    changes: ChangeSet

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]


def has_markers(content: bytes) -> bool:
    return bool(_MARKER.search(content))


class Repository:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def create(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        init(self.folder)
        info = self.folder / ".git/info"
        info.mkdir(exist_ok=True)
        (info / "attributes").write_text(_ATTRIBUTES)
        (info / "exclude").write_text(_EXCLUDED)
        for key, value in _SETTINGS.items():
            self._git("config", key, value)

    def import_commit(self, message: str, files: Mapping[str, File | None], parent: str = "") -> str:
        """Makes a commit without touching the working tree."""
        stream = b"".join(_commit_stream(message, files, parent))
        # git would try each file as a delta of the one before it, which is another file.
        options = ("--quiet", "--force", "--date-format=now", "--depth=0")
        git(self.folder, "fast-import", *options, stdin=stream)
        id = self._git("rev-parse", _SCRATCH)
        self._git("update-ref", "-d", _SCRATCH)
        return id

    def start_series(self, upstream: str, picks: Sequence[str]) -> None:
        """Rebases the picks onto `upstream`. At a conflict, the rebase stays open."""
        if self.is_rebasing:
            self._git("rebase", "--quit")
        self._git("tag", "--force", UPSTREAM, upstream)
        # `git rebase --abort` returns here. On `upstream` itself, that would look like dropping every patch.
        start = self._git("commit-tree", f"{upstream}^{{tree}}", "-m", _START)
        self._git("checkout", "--quiet", "--force", "-B", BRANCH, start if picks else upstream)
        if picks:
            (self.folder / _TODO).write_text("".join(f"pick {id}\n" for id in picks))
            self._rebase("--interactive", "--empty=keep", "--onto", upstream, start, editor=f"cp {_TODO}")

    def continue_rebase(self) -> None:
        self._git("add", "--all")
        self._rebase("--continue")

    def fold_into(self, commit: str, upstream: str) -> None:
        """Makes the uncommitted work a part of an earlier commit."""
        self._git("add", "--all")
        self._git("commit", "--quiet", "--message", f"fixup! {commit}")
        self._rebase("--interactive", "--autosquash", "--empty=keep", upstream)

    def uncommitted(self, message: str) -> str:
        """The working tree as a commit on HEAD, which stays where it is."""
        self._git("add", "--all")
        return self._git("commit-tree", self._git("write-tree"), "-p", "HEAD", "-m", message)

    def state(self) -> str:
        """Changes with any commit and any edit. It stages all files, conflicted ones too."""
        self._git("add", "--all")
        return f"{self.head} {self._git('write-tree')}"

    def set_aside(self) -> str:
        """Keeps all that is there, committed or not, on a new branch."""
        tip = self.uncommitted("Uncommitted work") if self.is_dirty else self.head
        taken = self._git("branch", "--list", "earlier-*", "--format=%(refname:short)").split()
        name = next(f"earlier-{n}" for n in range(1, len(taken) + 2) if f"earlier-{n}" not in taken)
        self._git("branch", name, tip)
        return name

    @property
    def head(self) -> str:
        """Empty before the first checkout."""
        return self._git("rev-parse", "--quiet", "--verify", "HEAD", check=False)

    @property
    def branch(self) -> str:
        return self._git("branch", "--show-current")

    @property
    def is_rebasing(self) -> bool:
        return any((self.folder / ".git" / name).is_dir() for name in ("rebase-merge", "rebase-apply"))

    @property
    def is_dirty(self) -> bool:
        return bool(self._git("status", "--porcelain", "--untracked-files=all"))

    @property
    def is_at_start(self) -> bool:
        """Whether it holds nothing but the source, as after `git rebase --abort`."""
        return self._git("log", "-1", "--format=%P%s") == _START and not self.is_dirty

    def descends_from(self, commit: str) -> bool:
        return git(self.folder, "merge-base", "--is-ancestor", commit, "HEAD", check=False).returncode == 0

    def stopped_at(self) -> str:
        """The message of the commit that the rebase could not pick."""
        return self._git("log", "-1", "--format=%B", "REBASE_HEAD", "--", check=False)

    def unmerged(self) -> dict[str, set[int]]:
        """Each conflicted path, with git's stages of it: 2 is upstream's file, and 3 the patch's."""
        stages: dict[str, set[int]] = {}
        for entry in self._entries("ls-files", "--unmerged", "-z"):
            fields, _, path = entry.partition("\t")
            stages.setdefault(path, set()).add(int(fields.split()[2]))
        return stages

    def ignored(self) -> list[str]:
        paths = self._entries("ls-files", "--others", "--ignored", "--exclude-standard", "--directory", "-z")
        return [path for path in paths if "__pycache__" not in path]

    def series(self, upstream: str, tip: str = "HEAD") -> list[Commit]:
        commits = []
        for line in self._git("rev-list", "--reverse", "--parents", f"{upstream}..{tip}").splitlines():
            id, *parents = line.split()
            if len(parents) != 1:
                raise InputError(
                    f"{id[:12]} in {self.folder} is a merge, and patches are a series. "
                    f"Run `git rebase {UPSTREAM}` there."
                )
            commits.append(Commit(id, self._git("log", "-1", "--format=%B", id), self.changes(id)))
        return commits

    def changes(self, commit: str) -> ChangeSet:
        entries = self._entries("diff-tree", "-r", "-z", "--no-commit-id", "--no-renames", commit)
        changes = {}
        for fields, path in zip(entries[::2], entries[1::2], strict=True):
            old_mode, new_mode, old_blob, new_blob, _ = fields.removeprefix(":").split()
            changes[path] = Edit(self._file(path, old_mode, old_blob), self._file(path, new_mode, new_blob))
        return changes

    def _file(self, path: str, mode: str, blob: str) -> File | None:
        if not int(mode):
            return None
        if mode not in _MODES:
            raise InputError(
                f"{self.folder / path} is a link or a repository, and a patch carries only files. Remove it."
            )
        return File(git(self.folder, "cat-file", "blob", blob).stdout, _MODES[mode])

    def _rebase(self, *args: str, editor: str = "true") -> None:
        settings = _as_options([*_UNATTENDED, f"sequence.editor={editor}"])
        done = git(self.folder, *settings, "rebase", *args, check=False)
        if done.returncode and not self.unmerged():
            said = (done.stdout + done.stderr).decode(errors="replace").strip()
            raise SparkfleetError(f"git rebase stopped in {self.folder}. Mend it there. git said:\n{said}")

    def _entries(self, *args: str) -> list[str]:
        return git(self.folder, *args).stdout.decode(errors="surrogateescape").split("\0")[:-1]

    def _git(self, *args: str, check: bool = True) -> str:
        done = git(self.folder, *_as_options(_UNATTENDED), *args, check=check)
        return done.stdout.decode(errors="replace").strip()


def _as_options(settings: Iterable[str]) -> list[str]:
    options = []
    for setting in settings:
        options += ["-c", setting]
    return options


def _commit_stream(message: str, files: Mapping[str, File | None], parent: str) -> Iterator[bytes]:
    """The input of `git fast-import`."""
    yield f"commit {_SCRATCH}\ncommitter sparkfleet <> now\n".encode()
    yield _data(message.encode(errors="replace"))
    if parent:
        yield f"from {parent}\n".encode()
    for path, file in files.items():
        name = b'"%b"' % b"".join(b"\\%03o" % byte for byte in path.encode(errors="surrogateescape"))
        if file is None:
            yield b"D %b\n" % name
        else:
            yield b"M 100%o inline %b\n" % (plain_mode(file.mode), name)
            yield _data(file.content)


def _data(content: bytes) -> bytes:
    return b"data %d\n%b\n" % (len(content), content)
