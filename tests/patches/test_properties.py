"""Seeded random trees and series: twice equals once, revert restores, and no failed write loses anything."""

import errno
import itertools
import os
import random
import shutil
import signal
from contextlib import suppress
from dataclasses import dataclass

import pytest

from sparkfleet.patches.kinds.catalog import load_file
from sparkfleet.patches.local import actions
from sparkfleet.patches.tree.files import File
from sparkfleet.patches.verdicts import Proposal, Verdict
from sparkfleet_runtime.errors import SparkfleetError
from tests.patches.support import diff, make_tree, seeds, snapshot

WRITES = ("replace", "unlink", "mkdir", "rmdir", "fsync")


def history(rng, steps):
    """A tree's texts at the start and after each step. Steps edit, add and delete, and often overlap."""
    numbers = itertools.count()

    def lines(count):
        return [f"v{next(numbers)} = {rng.randrange(3)}\n" for _ in range(count)]

    states = [
        {"pkg/__init__.py": "x = 0\n"}
        | {f"pkg/m{n}.py": "".join(lines(rng.randint(1, 12))) for n in range(3)}
    ]
    for _ in range(steps):
        state = dict(states[-1])
        for path in rng.sample(sorted(state), min(2, len(state))):
            action, old = rng.random(), state[path].splitlines(True)
            if action < 0.2 and path != "pkg/__init__.py":
                del state[path]
            elif action < 0.4:
                state[f"pkg/d{rng.randrange(2)}/sub/n{next(numbers)}.py"] = "".join(lines(2))
            else:
                place = rng.randint(0, len(old))
                state[path] = "".join(
                    old[:place] + lines(rng.randint(1, 2)) + old[place + rng.randrange(3) :]
                )
        states.append(state)
    return states


def steps(states):
    for old, new in itertools.pairwise(states):
        yield {p: (old.get(p), new.get(p)) for p in sorted(old | new) if old.get(p) != new.get(p)}


def as_file(rng, folder, number, step):
    if rng.random() < 0.7:
        name, text = f"{number}.diff", "".join(diff(path, *texts) for path, texts in step.items())
    else:
        # It insists on the old text, so that a second run would fail.
        name, text = (
            f"{number}.py",
            (
                f"from pathlib import Path\nfor name, (old, new) in {step!r}.items():\n"
                "    path = Path(name)\n    assert old == (path.read_text() if path.exists() else None)\n"
                "    path.parent.mkdir(parents=True, exist_ok=True)\n"
                "    path.unlink() if new is None else path.write_text(new)\n"
            ),
        )
    return load_file(make_tree(folder, {name: text}) / name, name)


@pytest.mark.parametrize("seed", seeds(3, 40))
def test_twice_equals_once_and_revert_restores(tmp_path, seed):
    rng = random.Random(seed)
    states = history(rng, rng.randint(1, 4))
    endings = {path: rng.choice(["\n", "\r\n"]) for path in states[0]}
    root = make_tree(
        tmp_path / "tree", {path: text.replace("\n", endings[path]) for path, text in states[0].items()}
    )
    for path in states[0]:
        (root / path).chmod(rng.choice([0o644, 0o600, 0o755, 0o664]))
    series = [as_file(rng, tmp_path / "patches", *step) for step in enumerate(steps(states))]
    before = snapshot(root)

    # Some of it first, as when an operator adds patches over time.
    assert actions.apply(root, series[: rng.randrange(len(series))], "aarch64").fits
    assert actions.apply(root, series, "aarch64").fits
    once = snapshot(root)
    assert {path: state for path, state in snapshot(root, state=False).items() if state[0]} == {
        path: (text.replace("\n", endings.get(path, "\n")).encode(), before.get(path, (None, 0o644))[1])
        for path, text in states[-1].items()
    }
    assert {outcome.verdict for outcome in actions.apply(root, series, "aarch64").outcomes} == {
        Verdict.APPLIED
    }
    assert snapshot(root) == once

    assert actions.revert(root, rng.sample(series, len(series)), "aarch64").fits
    assert snapshot(root) == before


@dataclass
class Strict:
    """A patch that starts no process, so that every counted write is the journal's."""

    name: str
    step: dict
    origin = digest = property(lambda self: self.name)

    def plan(self, target):
        assert all(target.tree.text(path) == old for path, (old, _) in self.step.items())
        return Proposal(
            Verdict.APPLIES, "", {path: new and File(new.encode()) for path, (_, new) in self.step.items()}
        )


def run_failing(work, root, series, fatal_write, failure):
    """Whether it came as far as that write."""
    count = itertools.count()

    def failing(real):
        def call(*args, **keywords):
            number = next(count)
            if number == fatal_write and failure == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if number == fatal_write or (number > fatal_write and failure == "lasting-error"):
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(SparkfleetError):
        for name in WRITES:
            patch.setattr(os, name, failing(getattr(os, name)))
        work(root, series, "aarch64")
    return next(count) > fatal_write


def run_killed(*arguments):
    """`run_failing` in a child process. Only a kill needs one, and a fork of pytest is slow."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    status = 1
    try:
        status = int(run_failing(*arguments))
    finally:
        os._exit(status)


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["kill", "one-error", "lasting-error"])
@pytest.mark.parametrize("work", [actions.apply, actions.revert])
@pytest.mark.parametrize("seed", [1, 3])
def test_a_failure_at_any_write_loses_nothing(tmp_path, monkeypatch, seed, work, failure):
    monkeypatch.setattr(os, "fsync", fsync)
    states = history(random.Random(seed), 2)
    series = [Strict(f"step-{number}", step) for number, step in enumerate(steps(states))]
    plain, patched = make_tree(tmp_path / "plain", states[0]), make_tree(tmp_path / "patched", states[0])
    actions.apply(patched, series, "aarch64")
    whole = [snapshot(plain), snapshot(patched, state=False)]
    run = run_killed if failure == "kill" else run_failing

    for fatal_write in itertools.count():
        root = shutil.copytree(plain if work is actions.apply else patched, tmp_path / str(fatal_write))
        if not run(work, root, series, fatal_write, failure):
            break
        left = snapshot(root)
        if failure == "one-error":
            assert snapshot(root, state=False) in whole
        assert actions.check(root, series, "aarch64").fits and snapshot(root) == left
        if fatal_write % 2:
            assert actions.apply(root, series, "aarch64").fits and snapshot(root) == snapshot(patched)
        assert actions.revert(root, series, "aarch64").fits and snapshot(root) == snapshot(plain)
    assert fatal_write > 15


def fsync(descriptor):
    """A killed process loses nothing that the kernel has, and thousands of real syncs are slow."""
