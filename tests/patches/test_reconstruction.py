"""The base that a conflicting diff gets, judged by what real git then merges."""

import random
import shutil

import pytest

from sparkfleet.patches.kinds.diffs.diff import Diff
from sparkfleet.patches.kinds.options import Options
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.views import Folder, put
from tests.patches.repositories import Repository
from tests.patches.support import diff, make_tree, seeds

PATH = "pkg/core.py"
BASE = "".join(f"v{number} = {number}\n" for number in range(40))


def changed(text, **values):
    for name, value in values.items():
        text = text.replace(f"{name} = {name[1:]}\n", f"{name} = {value}\n")
    return text


def reconstruct(root, text, **options):
    return Diff.from_saved("fix.diff", "fix.diff", text.encode(), Options(**options)).reconstruct(
        Folder(root)
    )


def merge(tmp_path, files, text, **options):
    """Picks the reconstructed commit onto the tree. Returns the files, and git's status of unmerged ones."""
    work = Repository(tmp_path / "work")
    tree = work.commit({"pkg/__init__.py": "", **files})
    changes = reconstruct(work.folder, text, **options)
    for side in ("before", "after"):
        for path, edit in changes.items():
            put(work.folder, path, getattr(edit, side))
        picked = work.commit()
    work.git("checkout", "--quiet", tree)
    work.git("cherry-pick", "--no-commit", picked, check=False)
    status = {line[3:]: line[:2] for line in work.git("status", "--porcelain").decode().splitlines()}
    unmerged = {path: code for path, code in status.items() if "U" in code or code == "AA"}
    merged = {path: content.decode() for path, (content, _) in work.files().items()}
    shutil.rmtree(work.folder)
    return merged, unmerged


def without_labels(text):
    return "".join(line[:7] + "\n" if line[0] in "<>" else line for line in text.splitlines(True))


def markers(ours, theirs):
    return f"<<<<<<<\n{ours}=======\n{theirs}>>>>>>>\n"


@pytest.mark.parametrize("form", ["plain", "reverse", "subdir", "crlf"])
def test_only_the_misfit_hunk_gets_markers(tmp_path, form):
    mine = changed(BASE, v5="'fits'", v18="'mine'", v32="'merged'")
    tree = "# A new header.\n" * 9 + changed(BASE, v18="'theirs'", v32="'merged'")
    text, options = {
        "reverse": (diff(PATH, mine, BASE), {"reverse": True}),
        "subdir": (diff("core.py", BASE, mine), {"subdir": "pkg"}),
    }.get(form, (diff(PATH, BASE, mine) + diff("tests/test_core.py", "a\n", "b\n"), {}))
    ending = "\r\n" if form == "crlf" else "\n"
    merged, unmerged = merge(tmp_path, {PATH: tree.replace("\n", ending)}, text, **options)
    conflict = markers("v18 = 'theirs'\n", "v18 = 'mine'\n")
    expected = changed(tree, v5="'fits'").replace("v18 = 'theirs'\n", conflict)
    assert unmerged == {PATH: "UU"}
    assert merged[PATH].count(ending) == expected.count("\n")
    assert without_labels(merged[PATH].replace(ending, "\n")) == expected


def test_a_later_commit_may_be_the_one_that_does_not_fit(tmp_path):
    first = changed(BASE, v5="'one'")
    second = changed(first, v8="'mine'").replace("'one'", "'two'")
    move = f"diff --git a/{PATH} b/pkg/new.py\nrename from {PATH}\nrename to pkg/new.py\n"
    text = diff(PATH, BASE, first) + diff(PATH, first, second) + move
    merged, unmerged = merge(tmp_path, {PATH: changed(BASE, v8="'theirs'")}, text)
    assert (unmerged, PATH in merged) == ({"pkg/new.py": "UU"}, False)
    conflict = markers("v8 = 'theirs'\n", "v8 = 'mine'\n")
    assert without_labels(merged["pkg/new.py"]) == second.replace("v8 = 'mine'\n", conflict)


def test_a_tree_with_the_first_commit_takes_the_second(tmp_path):
    first, second = changed(BASE, v5="'one'"), changed(BASE, v5="'two'")
    merged, unmerged = merge(tmp_path, {PATH: first}, diff(PATH, BASE, first) + diff(PATH, first, second))
    assert (merged[PATH], unmerged) == (second, {})


def test_both_sides_append(tmp_path):
    merged, _ = merge(tmp_path, {PATH: BASE + "theirs = 1\n"}, diff(PATH, BASE, BASE + "mine = 1\n"))
    assert without_labels(merged[PATH]) == BASE + markers("theirs = 1\n", "mine = 1\n")


def test_code_that_has_gone_is_not_merged_into_other_code(tmp_path):
    other = "".join(f"print('{letter}')\n" for letter in "abcdefghijklmnopqrstuvwxyz")
    merged, unmerged = merge(tmp_path, {PATH: other}, diff(PATH, BASE, changed(BASE, v9="'mine'")))
    start, _, rest = without_labels(merged[PATH]).partition("<<<<<<<\n=======\n")
    theirs, _, end = rest.partition(">>>>>>>\n")
    assert (unmerged, start + end) == ({PATH: "UU"}, other) and "v9 = 'mine'" in theirs


def test_whole_files_conflict_as_git_knows_it(tmp_path):
    files = {
        "pkg/added.py": "theirs = 1\n",
        "pkg/deleted.py": changed(BASE, v3="'theirs'"),
        "pkg/old.py": "x\n",
    }
    text = (
        diff("pkg/added.py", None, "mine = 1\n")
        + diff("pkg/deleted.py", BASE, None)
        + diff("pkg/missing.py", BASE, changed(BASE, v5="'a'", v30="'b'"))
        + diff("pkg/old.py", "x\n", None)
        + diff("pkg/gone.py", "y\n", None)
        + diff("pkg/new.py", None, "new = 1\n")
    )
    merged, unmerged = merge(tmp_path, files, text)
    assert unmerged == {"pkg/added.py": "AA", "pkg/deleted.py": "UD", "pkg/missing.py": "DU"}
    assert merged["pkg/missing.py"].index("'a'") < merged["pkg/missing.py"].index("'b'")
    assert merged["pkg/new.py"] == "new = 1\n" and "pkg/old.py" not in merged


def test_a_binary_file_that_differs_has_no_base(tmp_path):
    work = Repository(tmp_path / "work")
    work.commit({"pkg/table.bin": b"\0one"})
    work.commit({"pkg/table.bin": b"\0two"})
    root = make_tree(tmp_path / "tree", {"pkg/table.bin": b"\0three"})
    with pytest.raises(Conflict, match="the binary patch is for other content"):
        reconstruct(root, work.git("diff", "--binary", "HEAD~").decode())


def edited(rng, text, author, count):
    lines = text.splitlines(True)
    for number in range(count):
        place = rng.randrange(len(lines))
        added = [f"{author}_{number}_{line} = 0\n" for line in range(rng.randrange(3))]
        lines[place : place + rng.randrange(0 if added else 1, 3)] = added
    return "".join(lines)


@pytest.mark.parametrize("seed", seeds(4, 60))
def test_the_merge_is_the_one_that_the_true_base_gives(tmp_path, seed):
    rng = random.Random(seed)
    mine, theirs = edited(rng, BASE, "mine", 3), edited(rng, BASE, "theirs", 4)
    truth = Repository(tmp_path / "truth")
    make_tree(truth.folder, {"theirs": theirs, "base": BASE, "mine": mine})
    truth.git("merge-file", "theirs", "base", "mine", check=False)
    merged, _ = merge(tmp_path, {PATH: theirs}, diff(PATH, BASE, mine))
    assert without_labels(merged[PATH]) == without_labels((truth.folder / "theirs").read_text())
