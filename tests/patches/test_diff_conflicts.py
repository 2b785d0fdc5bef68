"""What a diff's conflict shows, and accepting a placement with fuzz."""

import re
import shutil

import pytest

from sparkfleet.patches.kinds.catalog import load_file
from sparkfleet.patches.kinds.options import Options
from sparkfleet.patches.stacks import plan_cache
from tests.patches.support import diff, make_tree, make_wheel, patches, snapshot, verdicts

PATH = "pkg/core.py"
BASE = "".join(f"v{number} = {number}\n" for number in range(1, 41))
MINE = BASE.replace("v9 = 9\n", "v9 = 9\nmine = 1\n")


def moved_on(text):
    return "# New.\n" + text.replace("v7 = 7", "v7 = 70")


def conflict(root, patch, *options):
    [entry] = patches("check", root, patch, *options)
    assert entry["verdict"] == "conflict" and entry["reason"].isprintable()
    return entry


def offered(root, patch, *options):
    return re.search(r'accept = \["(\w{12})"\].* --accept \1', conflict(root, patch, *options)["detail"])[1]


def test_it_shows_both_texts_and_what_upstream_has(root, save):
    mine = MINE.replace("v20 = 20", "v20 = 0").replace("v35 = 35", "v35 = 0")
    tree = "# New.\n" + MINE.replace("v20 = 20", "v20 = -1")
    make_tree(root, {PATH: tree, "pkg/done.py": "x = 2\n"})
    text = (
        diff(PATH, BASE, mine) + diff("pkg/done.py", "x = 1\n", "x = 2\n") + diff("docs/a.md", "a\n", "b\n")
    )
    assert conflict(root, save("fix.diff", text))["detail"].splitlines() == [
        "pkg/core.py: the hunk at line 17 expects:",
        *(f"     {number} | v{number} = {number}" for number in (17, 18, 19)),
        "!    20 | v20 = 20",
        *(f"     {number} | v{number} = {number}" for number in (21, 22, 23)),
        "The nearest place has:",
        *(f"     {number + 2} | v{number} = {number}" for number in (17, 18, 19)),
        "!    22 | v20 = -1",
        *(f"     {number + 2} | v{number} = {number}" for number in (21, 22, 23)),
        "Upstream already has:",
        "  the whole change to pkg/done.py",
        "  the hunk at line 7 of pkg/core.py",
    ]


@pytest.mark.parametrize(
    ("tree", "text", "shown"),
    [
        (moved_on(MINE), diff(PATH, BASE, MINE), "line 7 of pkg/core.py, with other lines around it"),
        ("print()\n", diff(PATH, BASE, MINE), "Nothing in the file is like it."),
        ("x = 2\n", diff(PATH, None, "x = 1\n"), "The tree already has it as:\n!     1 | x = 2"),
        (MINE, diff(PATH, BASE, None), "!    10 | mine = 1"),
        (BASE.replace("v9 = 9", "v9 = 9 "), diff(PATH, BASE, MINE), "v9 = 9 (ends in a space)"),
    ],
    ids=["merged", "gone", "added", "deleted", "space"],
)
def test_it_says_what_became_of_the_place(root, save, tree, text, shown):
    detail = conflict(make_tree(root, {PATH: tree}), save("fix.diff", text))["detail"]
    assert shown in detail and "accept" not in detail


def test_it_is_bounded_and_cannot_redraw_the_terminal(root, save):
    def table(value):
        return "".join(f"v{number} = {value if number % 10 == 5 else 0}\n" for number in range(3000))

    path = "pkg/\x1b[2J.py"
    make_tree(root, {path: table("'\x1b[2J\r\u202e" + "x" * 5000 + "'")})
    detail = conflict(root, save("fix.diff", diff(path, table(1), table(2))))["detail"]
    assert all(line.isprintable() and len(line) < 400 for line in detail.split("\n"))
    assert "v5 = '\\x1b[2J\\r\\u202exxx" in detail and detail.count("\n") < 120
    assert detail.endswith("and 288 more.")


@pytest.fixture
def fuzzy(root, save):
    make_tree(root, {PATH: moved_on(BASE)})
    return save("fix.diff", diff(PATH, BASE, MINE) + diff("pkg/new.py", None, "x = 1\n"))


def test_fuzz_shows_where_it_would_land(root, fuzzy):
    detail = conflict(root, fuzzy)["detail"]
    assert "!     7 | v7 = 7\n" in detail
    assert "It would land at line 8 (it needs fuzz 1):\n!     8 | v7 = 70\n" in detail
    assert "     10 | v9 = 9\n+       | mine = 1\n     11 | v10 = 10\n" in detail


@pytest.mark.parametrize("journal", [True, False])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_an_accepted_placement_applies_once_and_reverts_exactly(root, fuzzy, journal, ending):
    before = snapshot(make_tree(root, {PATH: moved_on(BASE).replace("\n", ending)}))
    accept = ("--accept", "0" * 12, "--accept", offered(root, fuzzy))
    assert verdicts("apply", root, fuzzy, *accept) == ["applies"]
    if not journal:
        shutil.rmtree(root / ".sparkfleet-patches")
        assert "accept" not in conflict(root, fuzzy)["detail"]
    else:
        assert verdicts("apply", root, fuzzy) == ["applied"]
    assert verdicts("apply", root, fuzzy, *accept) == ["applied"]
    assert (root / PATH).read_bytes() == moved_on(MINE).replace("\n", ending).encode()
    assert verdicts("revert", root, fuzzy, *accept) == ["applied"]
    assert snapshot(root) == before


def test_an_id_is_for_one_version_of_the_file_and_of_the_diff(root, fuzzy, save):
    first = offered(root, fuzzy)
    other = save("other.diff", fuzzy.read_text().replace("mine = 1", "mine = 2"))
    assert offered(root, other, "--accept", first) != first
    make_tree(root, {PATH: moved_on(BASE) + "far_away = 1\n"})
    second = offered(root, fuzzy, "--accept", first)
    assert verdicts("check", root, fuzzy, "--accept", first, "--accept", second) == ["applies"]


def test_no_id_is_offered_for_a_part_of_a_diff(root, fuzzy):
    assert "accept" not in conflict(make_tree(root, {"pkg/new.py": "x = 5\n"}), fuzzy)["detail"]


def test_a_cached_plan_does_not_outlive_its_acceptance(root, fuzzy, tmp_path, monkeypatch):
    monkeypatch.setattr(plan_cache, "cache_dir", lambda _: tmp_path)
    wheel = make_wheel(tmp_path / "pkg.whl", {PATH: moved_on(BASE), "pkg-1.dist-info/RECORD": ""})
    for accept, verdict in (((offered(root, fuzzy),), "applies"), ((), "conflict")):
        patch = load_file(fuzzy, "fix.diff", Options(accept=accept))
        [(outcome, _)] = plan_cache.plan(wheel, [patch], "aarch64")
        assert outcome.verdict == verdict


def test_a_removal_that_cannot_be_found_again_is_not_reverted_by_guess(root, save):
    old = "a = 1\nb = 2\nc = 3\n"
    patch = save(
        "fix.diff", "--- a/pkg/core.py\n+++ b/pkg/core.py\n@@ -1,3 +1,2 @@\n x = 0\n-c = 3\n y = 0\n"
    )
    accept = ("--accept", offered(make_tree(root, {PATH: old + "d = 4\n"}), patch))
    make_tree(root, {PATH: "a = 1\nb = 2\nd = 4\n"})
    assert verdicts("apply", root, patch, *accept) == ["applied"]
    [entry] = patches("revert", root, patch, *accept)
    assert entry["verdict"] == "conflict" and "Reinstall the package" in entry["reason"]
