"""Series on a local tree: check, diff, apply and revert."""

import json
import os
import subprocess
import sys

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
    code = "import sys, sparkfleet.patches.cli, sparkfleet.patches.bumps; sys.exit('pyinfra' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
