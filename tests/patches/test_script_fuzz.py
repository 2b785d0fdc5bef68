"""`patch` in a script places no hunk with fuzz until the operator has accepted that, as for a plain diff."""

import re
import sys

import pytest

from sparkfleet.patches.kinds.catalog import load_file
from sparkfleet.patches.kinds.options import Options
from sparkfleet.patches.stacks import plan_cache
from sparkfleet.patches.stacks.series import changes_by_source, plan_stack
from sparkfleet.site.stack import load_stack
from tests.patches.support import diff, make_tree, patches, snapshot, verdicts
from tests.sources.tiny import write_stack, write_wheel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU patch")

SITE = "/usr/local/lib/python3.12/dist-packages"
OLD = "import os\nimport sys\n\nLIMIT = 1\nTRIES = 3\n\nNAME = os.name\n"
NEW = OLD.replace("LIMIT = 1", "LIMIT = 2")
FIX = diff("pkg/core.py", OLD, NEW)
DRIFTED = "# A new line.\n" + OLD.replace("import os", "import os.path")
PLACED = DRIFTED.replace("LIMIT = 1", "LIMIT = 2")
PLAIN = f"patch -p1 -d {SITE} < fix.patch"
FILES = {
    "fix.patch": FIX,
    "fix.txt": FIX,
    "back.patch": diff("pkg/core.py", NEW, OLD),
    "whole.patch": diff(f"{SITE[1:]}/pkg/core.py", OLD, NEW),
}


@pytest.fixture
def root(root):
    return make_tree(root, {"pkg/core.py": DRIFTED})


def mod(tmp_path, body=PLAIN, files=FILES):
    return make_tree(tmp_path / "mod", {"run.sh": f"#!/bin/bash\nset -e\n{body}\n", **files})


def offered(root, patch, *options):
    """The id that a conflict offers, and its entry."""
    [entry] = patches("check", root, patch, *options)
    assert entry["verdict"] == "conflict", entry["reason"]
    return re.search(r"accept it as ([0-9a-f]{12})\b", entry["reason"])[1], entry


@pytest.mark.parametrize(
    "body",
    [
        PLAIN,
        f"{PLAIN} >/dev/null 2>&1 || true",
        f"patch -Nsp1 --directory={SITE} -i $PWD/fix.txt",
        f"patch --quiet {SITE}/pkg/core.py fix.patch",
        f"patch -R -p1 -d{SITE} < back.patch",
        "patch -p1 -d / < whole.patch",
        f"git -C {SITE} apply -C1 $PWD/fix.patch",
    ],
)
def test_a_hunk_with_fuzz_shows_as_in_a_plain_diff_until_it_is_accepted(root, tmp_path, body):
    folder = mod(tmp_path, body)
    placement, entry = offered(root, folder)
    as_a_diff = [folder / "back.patch", "--reverse"] if "-R" in body else [folder / "fix.patch"]
    plain_placement, plain = offered(root, *as_a_diff)
    assert "It would land at line 2 (it needs fuzz 1)" in entry["detail"]
    assert entry["detail"] == plain["detail"].replace(plain_placement, placement)
    assert verdicts("apply", root, folder, "--accept", placement) == ["applies"]
    assert (root / "pkg/core.py").read_text() == PLACED


def test_fuzz_in_a_file_that_is_moved_into_the_tree_shows_as_the_whole_change(root, tmp_path):
    core = f"{SITE}/pkg/core.py"
    folder = mod(tmp_path, f"cp {core} /tmp/new.py\npatch -s /tmp/new.py fix.patch\nmv /tmp/new.py {core}")
    placement, entry = offered(root, folder)
    assert "/tmp/new.py: Hunk #1 succeeded at 2 with fuzz 1" in entry["detail"]
    assert "\n-LIMIT = 1\n+LIMIT = 2\n" in entry["detail"]
    assert verdicts("check", root, folder, "--accept", placement) == ["applies"]


def test_fuzz_in_a_copy_beside_the_file_is_seen(root, tmp_path):
    body = f"cd {SITE}/pkg\ncp core.py next.py\npatch next.py $OLDPWD/fix.patch\nmv next.py core.py"
    _, entry = offered(root, mod(tmp_path, body))
    assert "It would land at line 2" in entry["detail"]


def test_a_python_script_that_calls_patch_is_held_to_it_too(root, save):
    call = f"subprocess.run(['patch', '-p1'], input={FIX!r}, text=True, capture_output=True, check=True)"
    _, entry = offered(root, save("fix.py", f"import subprocess\n{call}\n"))
    assert "It would land at line 2" in entry["detail"]


@pytest.mark.parametrize(
    ("core", "body"),
    [
        ("# A new line.\n" + OLD, PLAIN),
        (DRIFTED, f"{PLAIN} --dry-run\necho 'A = 1' >> {SITE}/pkg/core.py"),
        (DRIFTED, f"{PLAIN}\n{PLAIN} -R\necho 'A = 1' > {SITE}/pkg/new.py"),
    ],
    ids=["moved", "only-tried", "taken-back"],
)
def test_what_needs_no_accepting(root, tmp_path, core, body):
    make_tree(root, {"pkg/core.py": core})
    assert verdicts("check", root, mod(tmp_path, body)) == ["applies"]


def test_an_id_holds_for_one_version_of_the_files(root, tmp_path):
    folder = mod(tmp_path)
    first, _ = offered(root, folder)
    make_tree(root, {"pkg/core.py": DRIFTED + "LATER = 1\n"})
    second, entry = offered(root, folder, "--accept", first)
    assert second != first
    assert "accepted so far is for other files" in entry["reason"]


@pytest.mark.parametrize("name", ["", "fix.patch"], ids=["script", "diff"])
def test_a_patch_on_record_needs_its_id_no_more(root, tmp_path, name):
    patch = mod(tmp_path) / name
    before = snapshot(root)
    placement, _ = offered(root, patch)
    assert verdicts("apply", root, patch, "--accept", placement, "--machine", "aarch64") == ["applies"]
    assert verdicts("apply", root, patch, "--machine", "aarch64") == ["applied"]
    # For another machine, a script runs again on the saved originals.
    assert verdicts("apply", root, patch, "--machine", "x86_64") == ["applied"]
    assert verdicts("revert", root, patch) == ["applied"]
    assert snapshot(root) == before


def test_a_conflict_leaves_nothing_for_the_next_script(root, tmp_path, save):
    check = save("check.sh", "grep -q 'LIMIT = 1' pkg/core.py && test ! -e pkg/*.orig && touch pkg/new.py")
    found = patches("check", root, mod(tmp_path), check)
    assert [entry["files"] for entry in found] == [[], ["pkg/new.py"]]


def test_a_stored_plan_does_not_outlive_the_id(root, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "cache"))
    folder = mod(tmp_path)
    placement, _ = offered(root, folder)
    for accept, verdict in [((placement,), "applies"), ((), "conflict")]:
        [(outcome, _)] = plan_cache.plan(root, [load_file(folder, "mod", Options(accept=accept))], "aarch64")
        assert outcome.verdict == verdict


def test_the_id_from_a_tree_holds_for_a_stack_with_that_wheel(root, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "cache"))
    placement, _ = offered(root, mod(tmp_path))
    wheel = write_wheel(tmp_path, "pkg", "1.0", {"pkg/__init__.py": "", "pkg/core.py": DRIFTED})
    tables = f'[[patches]]\npath = "mod"\nsource = "pkg"\naccept = ["{placement}"]\n'
    planned = plan_stack(load_stack(write_stack(tmp_path, [wheel], tables=tables)))
    assert changes_by_source(planned)["pkg"]["pkg/core.py"].after.content.decode() == PLACED
