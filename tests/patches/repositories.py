"""Real git repositories with seeded random histories, to hold diffs to what git does."""

import itertools

from tests.patches.support import make_tree
from tests.sources.repositories import run_git

# Few different lines, so that a hunk's context often fits in more than one place.
COMMON_LINES = ["\n", "}\n", "return 0\n", "-- a comment\n", "++ counter\n", "@@ -1 +1 @@\n", "From here\n"]
FOLDERS = ["pkg", "pkg/ops", "pkg/ops/deep er", "csrc", "tests", "tools", "kernels"]
NAMES = ["m{}.txt", "m{}.cu", "with space {}.txt", "cœur{}.txt", 'quo"te{}.txt', "[{}]*.txt"]


class Repository:
    def __init__(self, folder, object_format="sha1"):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.git("init", "--quiet", "--template=", f"--object-format={object_format}")

    def git(self, *args, stdin=None, check=True):
        return run_git(self.folder, *args, stdin=stdin, check=check)

    def commit(self, files=None):
        make_tree(self.folder, files or {})
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", "A step\n\n- with a list\n+ in it")
        return self.git("rev-parse", "HEAD").decode().strip()

    def files(self):
        return files_of(self.folder)


def files_of(root):
    """Each file's content, and whether it is executable."""
    return {
        str(path.relative_to(root)): (path.read_bytes(), bool(path.stat().st_mode & 0o100))
        for path in root.rglob("*")
        if path.is_file() and not {".git", ".sparkfleet-patches"} & set(path.parts)
    }


def write_files(root, files):
    make_tree(root, {path: content for path, (content, _) in files.items()})
    for path, (_, executable) in files.items():
        (root / path).chmod(0o755 if executable else 0o644)
    return root


class Developer:
    """Makes random changes in a repository's working tree."""

    FIXED = ("pyproject.toml", "pkg/__init__.py", "pkg/version.txt")

    def __init__(self, rng, repository, binary):
        self.rng, self.root, self.binary = rng, repository.folder, binary
        self.numbers = itertools.count()
        make_tree(self.root, dict.fromkeys(self.FIXED, "# 0\n"))
        for _ in range(4):
            self.add(None)

    def work(self, actions=("edit", "edit", "add", "delete", "rename", "copy", "chmod", "rewrite", "swap")):
        for _ in range(self.rng.randint(1, 3)):
            files = [self.root / path for path in sorted(files_of(self.root)) if path not in self.FIXED]
            if len(files) < 2:
                self.add(None)
            else:
                self.other, chosen = self.rng.sample(files, 2)
                getattr(self, self.rng.choice(actions))(chosen)

    def lines(self, count):
        return [
            self.rng.choice(COMMON_LINES)
            if self.rng.random() < 0.3
            else f"line {next(self.numbers)} " * 4 + "\n"
            for _ in range(count)
        ]

    def content(self):
        if self.binary and self.rng.random() < 0.15:
            return b"\0" + self.rng.randbytes(200)
        text = "".join(self.lines(self.rng.choice([0, 1, 5, 20, 30])))
        return (text.rstrip("\n") if self.rng.random() < 0.15 else text).encode()

    def new_path(self):
        path = self.root / self.rng.choice(FOLDERS) / self.rng.choice(NAMES).format(next(self.numbers))
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def add(self, _):
        self.new_path().write_bytes(self.content())

    def edit(self, path):
        old = path.read_bytes().splitlines(True)
        place = self.rng.randint(0, len(old))
        added = [line.encode() for line in self.lines(self.rng.randrange(3))]
        path.write_bytes(b"".join(old[:place] + added + old[place + self.rng.randrange(3) :]))

    def delete(self, path):
        path.unlink()

    def rename(self, path):
        moved = path.rename(self.new_path())
        if self.rng.random() < 0.5:
            self.edit(moved)
        if self.rng.random() < 0.2:
            path.write_bytes(self.content())

    def copy(self, path):
        copy = self.new_path()
        copy.write_bytes(path.read_bytes())
        self.edit(self.rng.choice([path, copy]))

    def chmod(self, path):
        path.chmod(0o644 if path.stat().st_mode & 0o100 else 0o755)

    def rewrite(self, path):
        path.write_bytes(self.content())

    def swap(self, path):
        one, other = path.read_bytes(), self.other.read_bytes()
        path.write_bytes(other)
        self.other.write_bytes(one)
