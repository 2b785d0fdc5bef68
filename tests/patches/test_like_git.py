"""Seeded random commit series, saved in each way that people save them, against what real git gives."""

import random
import subprocess

import pytest

from sparkfleet.patches.kinds.catalog import load_file
from sparkfleet.patches.local import actions
from sparkfleet.patches.verdicts import Verdict
from tests.patches.repositories import Developer, Repository, files_of, write_files
from tests.patches.support import make_tree, seeds

FIND_COPIES = ("--find-copies-harder",)


class History:
    def __init__(self, seed, folder, binary=True):
        self.rng = rng = random.Random(seed)
        self.folder = folder
        self.repository = Repository(folder / "work", rng.choice(["sha1", "sha1", "sha256"]))
        self.developer = Developer(rng, self.repository, binary)
        self.commits = [self.repository.commit()]
        self.states = [self.repository.files()]
        for number in range(1, rng.randint(2, 6)):
            self.developer.work()
            # So that no commit is empty, and each one builds on the last.
            self.commits.append(self.repository.commit({"pkg/version.txt": f"# {number}\n"}))
            self.states.append(self.repository.files())

    def mails(self, *options):
        return self.repository.git("format-patch", "--stdout", *options, self.commits[0])

    def steps(self, *options):
        pairs = zip(self.commits, self.commits[1:], strict=False)
        return [self.repository.git("diff", "--binary", *options, *pair) for pair in pairs]

    def load(self, texts):
        names = [f"{number}.patch" for number in range(len(texts))]
        folder = make_tree(self.folder / "patches", dict(zip(names, texts, strict=True)))
        return [load_file(folder / name, name) for name in names]


def verdicts(series):
    return {outcome.verdict for outcome in series.outcomes}


def check_both_ways(history, texts, before, after):
    """It applies and gives `after`. A tree that has no journal then has it, and gives `before` again."""
    patches = history.load(texts)
    root = write_files(history.folder / "before", before)
    series = actions.apply(root, patches, "aarch64")
    assert verdicts(series) == {Verdict.APPLIES}, series.outcomes
    assert files_of(root) == after

    upstream = write_files(history.folder / "after", after)
    series = actions.apply(upstream, patches, "aarch64")
    assert verdicts(series) == {Verdict.APPLIED}, series.outcomes
    assert files_of(upstream) == after
    assert actions.revert(upstream, patches, "aarch64").fits
    assert files_of(upstream) == before


FORMS = {
    "mails": lambda history: [history.mails()],
    "mails-with-copies": lambda history: [history.mails(*FIND_COPIES, "--cover-letter")],
    "mails-as-attachments": lambda history: [history.mails("--attach", "--no-renames")],
    "one-diff": lambda history: [
        history.repository.git("diff", "--binary", *FIND_COPIES, history.commits[0], "HEAD")
    ],
    "joined-diffs": lambda history: [b"".join(history.steps())],
    "log": lambda history: [
        history.repository.git("log", "-p", "--binary", "--reverse", *FIND_COPIES, f"{history.commits[0]}..")
    ],
    "a-file-for-each-commit": lambda history: history.steps(*FIND_COPIES),
    "no-prefix": lambda history: history.steps("--no-prefix"),
}


@pytest.mark.parametrize("seed", seeds(1, 8))
@pytest.mark.parametrize("form", FORMS)
def test_a_series_gives_gits_tree_and_is_then_applied(tmp_path, form, seed):
    history = History(f"{form} {seed}", tmp_path)
    check_both_ways(history, FORMS[form](history), history.states[0], history.states[-1])


@pytest.mark.parametrize("seed", seeds(1, 8))
def test_so_does_the_output_of_gnu_diff(tmp_path, seed):
    history = History(seed, tmp_path, binary=False)
    # It knows neither modes nor empty files.
    before, after = (
        {path: (content, False) for path, (content, _) in state.items() if content}
        for state in (history.states[0], history.states[-1])
    )
    write_files(tmp_path / "old", before)
    write_files(tmp_path / "new", after)
    text = subprocess.run(["diff", "-ruN", "old", "new"], cwd=tmp_path, capture_output=True).stdout
    check_both_ways(history, [text], before, after)


@pytest.mark.parametrize("seed", seeds(3, 40))
def test_on_a_tree_that_has_moved_on_it_gives_what_git_does(tmp_path, seed):
    history = History(seed, tmp_path)
    mails = history.mails(*history.rng.choice([(), FIND_COPIES, ("-B", "-M")]))
    repository = history.repository
    repository.git("checkout", "--quiet", history.commits[0])
    history.developer.work(("edit",) * 6 + ("rename", "delete", "chmod"))
    repository.commit()
    moved_on = repository.files()
    git_applies = repository.git("am", "--keep-cr", stdin=mails, check=False) is not None

    root = write_files(tmp_path / "ours", moved_on)
    [outcome] = actions.apply(root, history.load([mails]), "aarch64").outcomes
    if git_applies:
        assert (outcome.verdict, files_of(root)) == (Verdict.APPLIES, repository.files()), outcome.reason
    elif outcome.verdict is Verdict.CONFLICT:
        assert files_of(root) == moved_on
    elif "left out" not in outcome.reason:
        # git also stops at a hunk that has moved down from the first line, which GNU patch takes.
        repository.git("am", "--abort")
        for step in history.steps():
            repository.git("apply", "--unidiff-zero", stdin=step)
        assert (outcome.verdict, files_of(root)) == (Verdict.APPLIES, repository.files())
    else:
        # git also stops at a test that has gone.
        left_out = outcome.reason.partition("uses them: ")[2].split(", ")
        assert all(path.startswith("tests/") for path in left_out), outcome.reason
        excluded = [f"--exclude={path.replace('[', '[[]')}" for path in left_out]
        repository.git("am", "--abort")
        repository.git("am", "--keep-cr", *excluded, stdin=mails)
        assert files_of(root) == repository.files()


@pytest.mark.parametrize("seed", seeds(2, 15))
def test_a_tree_with_some_of_the_commits_is_never_taken_for_whole(tmp_path, seed):
    history = History(seed, tmp_path)
    mails, steps = history.mails(), history.steps()
    for count in range(1, len(steps)):
        root = write_files(tmp_path / str(count), history.states[count])
        assert verdicts(actions.check(root, history.load([mails]), "aarch64")) == {Verdict.CONFLICT}
        series = actions.apply(root, history.load(steps), "aarch64")
        expected = [Verdict.APPLIED] * count + [Verdict.APPLIES] * (len(steps) - count)
        assert [outcome.verdict for outcome in series.outcomes] == expected, series.outcomes
        assert files_of(root) == history.states[-1]


def as_wheel(files):
    """It has no tests and no tools, and its kernels lie in the package."""
    wheel = dict.fromkeys(
        ["pkg-1.dist-info/RECORD", "pkg/data/csrc/common.h", "kernels/__init__.py"], (b"", False)
    )
    for path, file in files.items():
        if path.startswith("csrc/"):
            wheel[f"pkg/data/{path}"] = file
        elif path.startswith(("pkg/", "kernels/")):
            wheel[path] = file
    return wheel


@pytest.mark.parametrize("seed", seeds(3, 30))
def test_a_wheel_ends_as_the_wheel_of_gits_tree_or_stays_as_it_was(tmp_path, seed):
    history = History(seed, tmp_path)
    before, after = as_wheel(history.states[0]), as_wheel(history.states[-1])
    patches = history.load([history.mails()])
    root = write_files(tmp_path / "wheel", before)
    [outcome] = actions.apply(root, patches, "aarch64").outcomes
    if outcome.verdict is Verdict.CONFLICT:
        assert outcome.reason.startswith(("tests/", "tools/")), outcome.reason
        assert files_of(root) == before
    else:
        assert (outcome.verdict, files_of(root)) == (Verdict.APPLIES, after)
        merged = write_files(tmp_path / "merged", after)
        assert verdicts(actions.check(merged, patches, "aarch64")) == {Verdict.APPLIED}
