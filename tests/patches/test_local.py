"""Series on a local tree: check, diff, apply and revert."""

import base64
import hashlib
import json
import os
import py_compile
import shutil
import subprocess
import sys

import pytest

from sparkfleet.patches.local.journal import Journal
from tests.patches.support import (
    CORE,
    RAISE,
    RAISED,
    diff,
    make_tree,
    make_wheel,
    patches,
    refused,
    snapshot,
    sparkfleet,
    verdicts,
)

AGAIN = diff("pkg/core.py", RAISED, CORE.replace("1", "3"))


def test_every_patch_gets_a_verdict_and_one_conflict_stops_all(root, save):
    series = [save("1.diff", RAISE), save("2.diff", diff("pkg/core.py", "x\n", "y\n")), save("3.diff", AGAIN)]
    before = snapshot(root)
    assert verdicts("apply", root, *series) == ["applies", "conflict", "applies"]
    assert sparkfleet("patch", "diff", root, *series).stdout == ""
    assert snapshot(root) == before


def test_patches_of_the_same_line_are_applied_and_reverted_together(root, save):
    first, second, before = save("1.diff", RAISE), save("2.diff", AGAIN), snapshot(root)
    assert verdicts("apply", root, first, second) == ["applies", "applies"]
    assert verdicts("apply", root, first, second) == ["applied", "applied"]
    assert "2.diff changed pkg/core.py after it" in patches("revert", root, first)[0]["reason"]
    assert verdicts("revert", root, second, first) == ["applied", "applied"]
    assert verdicts("revert", root, first, second) == ["not-needed", "not-needed"]
    assert snapshot(root) == before


def test_only_new_undefined_names_of_the_end_result_count(root, save):
    old = make_tree(root, {"pkg/a.py": "print(old)\n"}).joinpath("pkg/a.py").read_text()
    use = save("use.diff", diff("pkg/a.py", old, old + "print(sys)\n"))
    bind = save("bind.diff", diff("pkg/a.py", old + "print(sys)\n", "import sys\n" + old + "print(sys)\n"))
    assert verdicts("check", root, use, save("raise.diff", RAISE)) == ["conflict", "applies"]
    assert verdicts("check", root, use, bind) == ["applies", "applies"]


def test_a_file_is_replaced_so_that_its_hard_link_stays_as_it_was(root, save, tmp_path):
    (root / "pkg/core.py").chmod(0o440)
    os.link(root / "pkg/core.py", tmp_path / "in-cache")
    assert sparkfleet("patch", "apply", root, save("fix.diff", RAISE)).stdout.endswith("Changed 1 file.\n")
    assert snapshot(root)["pkg/core.py"] == (RAISED.encode(), 0o440)
    assert (tmp_path / "in-cache").read_text() == CORE


def test_revert_keeps_a_later_edit(root, save):
    verdicts("apply", root, patch := save("fix.diff", RAISE))
    before = snapshot(make_tree(root, {"pkg/core.py": RAISED + "mine = 1\n"}))
    assert verdicts("revert", root, patch) == ["conflict"]
    assert snapshot(root) == before


def test_a_diff_applied_by_hand_is_reverted_by_its_hunks(root, save):
    before = snapshot(root)
    assert verdicts("revert", make_tree(root, {"pkg/core.py": RAISED}), save("fix.diff", RAISE)) == [
        "applied"
    ]
    assert snapshot(root) == before


def test_git_apply_takes_the_printed_diff_to_the_same_result(tmp_path, save):
    files = {
        "pkg/a.py": CORE,
        "pkg/dos.txt": b"a\r\nb\r\n",
        "pkg/latin.txt": b"caf\xe9",
        "pkg/old.txt": "1\n",
    }
    ours, theirs = make_tree(tmp_path / "ours", files), make_tree(tmp_path / "theirs", files)
    script = save(
        "all.py",
        "import os\nos.chdir('pkg')\nos.rename('old.txt', 'new name.txt')\nos.chmod('a.py', 0o755)\n"
        "open('empty.py', 'w')\nopen('blob', 'wb').write(bytes(range(256)))\n"
        "for name in 'dos.txt', 'latin.txt':\n    open(name, 'ab').write(b'c\\n')\n",
    )
    printed = sparkfleet("patch", "diff", ours, script).stdout_bytes
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=printed, cwd=theirs, check=True, umask=0o22)
    assert len(patches("apply", ours, script)[0]["files"]) == 7
    assert snapshot(ours, state=False) == snapshot(theirs)


def test_an_archive_can_be_checked_but_not_written(tmp_path, save):
    wheel = make_wheel(tmp_path / "pkg.whl", {"pkg/core.py": CORE, "pkg-1.dist-info/RECORD": ""})
    assert verdicts("check", wheel, patch := save("fix.diff", RAISE)) == ["applies"]
    assert "is not a folder" in refused("patch", "apply", wheel, patch)
    wheel.write_bytes(wheel.read_bytes()[:50])
    assert "whole archive" in refused("patch", "check", wheel, patch)


def test_wrong_calls_name_their_cause(root):
    assert "does not exist" in refused("patch", "check", root / "typo", "exllamav3-arm64")
    assert "does not hold the package exllamav3" in refused("patch", "check", root, "exllamav3-arm64")
    assert "Did you mean exllamav3-arm64?" in refused("patch", "check", root, "exllama-arm64")
    assert "missing.diff is not a file" in refused("patch", "check", root, "missing.diff")
    make_tree(root, {"vllm/vllm/__init__.py": ""})
    assert "does not hold the package vllm" in refused("patch", "check", root, "vllm-b12x-swigluoai")


def test_a_newer_or_damaged_record_is_refused(root, save):
    verdicts("apply", root, patch := save("fix.diff", RAISE))
    index = root / ".sparkfleet-patches/state.json"
    index.write_text(json.dumps({"format": 2}))
    assert "newer" in refused("patch", "revert", root, patch)
    index.write_text("{")
    assert "damaged" in refused("patch", "revert", root, patch)


def test_the_command_does_not_import_pyinfra():
    modules = "sparkfleet.commands.patch, sparkfleet.patches.stacks.bumps"
    code = f"import sys, {modules}; sys.exit('pyinfra' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


OLD = "LEGACY = 1\n"
REMOVE = diff("pkg/old.py", OLD, None)
ADD = diff("pkg/extra.py", None, "EXTRA = 1\n")


def install(root, version, files):
    """As pip does: the files of the last version go, and files that it never knew stay."""
    for record in root.glob("*.dist-info/RECORD"):
        for line in record.read_text().splitlines():
            (root / line.partition(",")[0]).unlink(missing_ok=True)
        shutil.rmtree(record.parent)
    files = {"pkg/__init__.py": "", **files}
    rows = []
    for path, text in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        rows.append(f"{path},sha256={digest},{len(text)}\n")
    make_tree(root, {**files, f"pkg-{version}.dist-info/RECORD": "".join(rows)})


def write_first_journal(root, patch, digest, edits):
    """With only the fields that format 1 began with. `edits` has each path's text before and after."""
    files = {}
    for path, texts in edits.items():
        files[path] = []
        for text in texts:
            sha256 = text and hashlib.sha256(text.encode()).hexdigest()
            files[path].append(text and {"sha256": sha256, "mode": "644"})
            if text:
                make_tree(root, {f".sparkfleet-patches/{sha256}": text})
    record = {"name": patch.name, "origin": str(patch), "digest": digest, "files": files, "folders": []}
    index = {"format": 1, "applied": [record], "unfinished": None}
    make_tree(root, {".sparkfleet-patches/state.json": json.dumps(index)})


@pytest.mark.parametrize(
    ("text", "upstream"),
    [(REMOVE, CORE), (RAISE, RAISED), (RAISE, CORE + "NEW = 1\n"), (REMOVE + RAISE + ADD, CORE)],
    ids=["deleted-too", "merged", "moved-on", "with-a-leftover"],
)
def test_revert_after_an_upgrade_leaves_the_new_version_as_it_came(root, save, tmp_path, text, upstream):
    install(root, "1.0", {"pkg/core.py": CORE, "pkg/old.py": OLD})
    patch = save("fix.diff", text)
    assert verdicts("apply", root, patch) == ["applies"]
    install(root, "2.0", {"pkg/core.py": upstream})
    install(tmp_path / "fresh", "2.0", {"pkg/core.py": upstream})
    [entry] = patches("revert", root, patch)
    assert "applied to pkg-1.0, and the tree now holds pkg-2.0" in entry["reason"]
    assert snapshot(root) == snapshot(tmp_path / "fresh")
    # The record has gone, and the diff's own hunks must not bring the old version back either.
    assert verdicts("revert", root, patch) == ["not-needed"]
    assert snapshot(root) == snapshot(tmp_path / "fresh")


def test_revert_notices_an_upgrade_of_a_checkout(root, save):
    make_tree(root, {"pkg/old.py": OLD, "pkg/__init__.py": "__version__ = '1.0'\n"})
    verdicts("apply", root, patch := save("fix.diff", REMOVE))
    make_tree(root, {"pkg/__init__.py": "__version__ = '2.0'\n"})
    assert verdicts("revert", root, patch) == ["not-needed"]
    assert not (root / "pkg/old.py").exists()


def test_revert_notices_an_upgrade_that_states_no_version(root, save):
    make_tree(root, {"pkg/old.py": OLD})
    verdicts("apply", root, patch := save("fix.diff", REMOVE + RAISE))
    make_tree(root, {"pkg/core.py": CORE})
    assert verdicts("revert", root, patch) == ["conflict"]
    assert not (root / "pkg/old.py").exists()


def test_a_patch_that_sets_the_version_is_no_upgrade(root, save):
    old, new = "__version__ = '1.0'\n", "__version__ = '1.0+mine'\n"
    before = snapshot(make_tree(root, {"pkg/old.py": OLD, "pkg/__init__.py": old}))
    first, second = save("1.diff", REMOVE), save("2.diff", diff("pkg/__init__.py", old, new))
    assert verdicts("apply", root, first) + verdicts("apply", root, second) == ["applies", "applies"]
    assert verdicts("revert", root, first) + verdicts("revert", root, second) == ["applied", "applied"]
    assert snapshot(root) == before


def test_a_script_runs_again_on_a_new_version(root, save):
    install(root, "1.0", {"pkg/core.py": CORE, "pkg/x86_a.py": OLD})
    script = save("fix.py", "import glob, os\nfor path in glob.glob('pkg/x86_*'):\n    os.remove(path)\n")
    verdicts("apply", root, script)
    install(root, "2.0", {"pkg/core.py": CORE, "pkg/x86_b.py": OLD})
    [entry] = patches("apply", root, script)
    assert (entry["verdict"], entry["files"]) == ("applies", ["pkg/x86_b.py"])


@pytest.mark.parametrize("upgraded", [False, True])
def test_a_first_journal_opens(root, save, upgraded):
    text = "import os\nos.remove('pkg/old.py')\n"
    script = save("fix.py", text)
    install(root, "1.0", {"pkg/core.py": CORE, "pkg/old.py": OLD})
    (root / "pkg/old.py").unlink()
    digest = hashlib.sha256(b"\0" + text.encode()).hexdigest()
    write_first_journal(root, script, digest, {"pkg/old.py": (OLD, None)})
    assert verdicts("check", root, script) == ["applied"]
    if upgraded:
        install(root, "2.0", {"pkg/core.py": CORE})
    assert verdicts("revert", root, script) == ["conflict" if upgraded else "applied"]
    assert (root / "pkg/old.py").exists() != upgraded


def test_the_new_code_runs_after_apply_and_the_old_after_revert(root, save):
    def limit():
        code = "import pkg.core; print(pkg.core.LIMIT)"
        found = int(subprocess.check_output([sys.executable, "-S", "-B", "-c", code], cwd=root))
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(str(root / "pkg/core.py"), invalidation_mode=unchecked)
        return found

    patch = save("fix.diff", RAISE)
    assert limit() == 1
    verdicts("apply", root, patch)
    assert limit() == 2
    verdicts("revert", root, patch)
    assert limit() == 1


def test_a_package_whose_files_are_deleted_is_gone(root, save):
    before = snapshot(make_tree(root, {"pkg/sub/__init__.py": OLD}))
    py_compile.compile(str(root / "pkg/sub/__init__.py"))
    verdicts("apply", root, patch := save("fix.diff", diff("pkg/sub/__init__.py", OLD, None)))
    assert not (root / "pkg/sub").exists()
    verdicts("revert", root, patch)
    assert snapshot(root) == before


def test_a_new_folder_is_like_its_parent_whatever_the_umask(root, save):
    patch = save("fix.diff", diff("pkg/sub/new.py", None, OLD))
    if os.geteuid() == 0:
        os.chown(root / "pkg", 1234, 1234)
    umask = os.umask(0o077)
    try:
        verdicts("apply", root, patch)
    finally:
        os.umask(umask)
    parent, made = (root / "pkg").stat(), (root / "pkg/sub").stat()
    assert (made.st_mode, made.st_uid) == (parent.st_mode, parent.st_uid)


def test_an_edit_made_while_the_series_was_planned_is_kept(root, save, monkeypatch):
    commit = Journal.commit

    def edit_first(*args):
        make_tree(root, {"pkg/core.py": CORE + "mine = 1\n"})
        commit(*args)

    monkeypatch.setattr(Journal, "commit", edit_first)
    result = sparkfleet("patch", "apply", root, save("fix.diff", RAISE))
    assert result.exit_code == 1 and "was edited while" in result.stderr
    assert (root / "pkg/core.py").read_text() == CORE + "mine = 1\n"
