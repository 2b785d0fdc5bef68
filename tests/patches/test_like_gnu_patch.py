"""Seeded random diffs on files that have moved on, against what real GNU patch does with them."""

import difflib
import random
import re
import subprocess
from collections import Counter
from contextlib import suppress

import pytest

from sparkfleet.patches.kinds.diffs.diff import Diff
from sparkfleet.patches.kinds.diffs.lines import read_hunks
from sparkfleet.patches.kinds.diffs.placing import Misfit, place
from sparkfleet.patches.kinds.options import Options
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.views import Folder, Overlay
from sparkfleet.patches.verdicts import Verdict
from tests.patches.repositories import COMMON_LINES
from tests.patches.support import make_tree, seeds

PATH = "pkg/table.txt"
CASES_OF_A_SEED = 40


def lines(rng, count):
    return [
        rng.choice(COMMON_LINES[:3]) if rng.random() < 0.3 else f"line {rng.randrange(10**6)}\n"
        for _ in range(count)
    ]


def edited(rng, old, count):
    new = list(old)
    for _ in range(count):
        place = rng.randint(0, len(new))
        new[place : place + rng.randrange(3)] = lines(rng, rng.randrange(3))
    return new


def cases(seed):
    """Each is a diff and the file that it meets."""
    rng = random.Random(seed)
    for _ in range(CASES_OF_A_SEED):
        base = lines(rng, rng.randint(15, 60))
        mine = edited(rng, base, rng.randint(1, 3))
        text = "".join(difflib.unified_diff(base, mine, f"a/{PATH}", f"b/{PATH}", n=rng.choice([2, 3, 3, 5])))
        if text:
            yield text.encode(), "".join(edited(rng, base, rng.randint(1, 5))).encode()


def gnu_patch(root, text):
    """Its result and the most fuzz that it needed, or None if a hunk failed."""
    command = ["patch", "--force", "--strip=1", "--reject-file=-", "--output=result"]
    done = subprocess.run(command, cwd=root, input=text, capture_output=True)
    if done.returncode:
        return None
    fuzz = max(map(int, re.findall(rb"with fuzz (\d)", done.stdout)), default=0)
    return (root / "result").read_bytes(), fuzz


def plan(tree, text, *accept, undo=False):
    return Diff.from_saved("fix.diff", "fix.diff", text, Options(accept=accept)).against(tree, undo)


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_hunks_land_where_gnu_patch_puts_them(tmp_path, seed):
    seen = Counter()
    for text, content in cases(seed):
        expected = gnu_patch(make_tree(tmp_path, {PATH: content}), text)
        hunks = read_hunks(text[text.index(b"@@") :])
        try:
            result, landings = place(hunks, content, undoing=False)
        except Misfit:
            # Unlike `patch --force`, it puts no hunk into a file that seems to have its result.
            assert expected is None or seems_applied(tmp_path, hunks, expected[1]), (text, content)
            seen["misfit"] += 1
        else:
            assert (result, max(landing.fuzz for landing in landings)) == expected, (text, content)
            seen["fuzz" if expected[1] else "exact"] += 1
    assert len(seen) == 3


def seems_applied(root, hunks, fuzz):
    header = f"--- a/{PATH}\n+++ b/{PATH}\n".encode()
    results = [gnu_patch(root, header + hunk.reversed().as_text()) for hunk in hunks]
    return any(result and result[1] <= fuzz for result in results)


@pytest.mark.parametrize("seed", seeds(1, 8))
def test_fuzz_needs_accepting_and_can_then_be_undone_exactly(tmp_path, seed):
    accepted = undone = 0
    for text, content in cases(seed):
        tree = Folder(make_tree(tmp_path, {PATH: content}))
        expected = gnu_patch(tmp_path, text)
        try:
            proposal = plan(tree, text)
        except Conflict as conflict:
            assert expected is None or expected[1], (text, content)
            ids = re.findall(r"--accept (\w{12})", conflict.detail)
        else:
            if expected and not expected[1]:
                assert proposal.files[PATH].content == expected[0], (text, content)
            continue
        if ids:
            accepted += 1
            files = plan(tree, text, *ids).files
            assert files[PATH].content == expected[0], (text, content)
            patched = Overlay(tree, files)
            assert plan(patched, text, *ids).verdict is Verdict.APPLIED
            # Without a journal, a removal that has lost all of its context cannot be found again.
            with suppress(Conflict):
                assert plan(patched, text, *ids, undo=True).files[PATH].content == content, (text, content)
                undone += 1
    assert undone > accepted * 0.6
