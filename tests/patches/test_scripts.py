"""Operators' scripts, with the habits that they really have."""

import os
import time
from pathlib import Path

import pytest

from sparkfleet.patches.trees import Folder
from tests.patches.support import CORE, RAISE, RAISED, make_tree, patches, refused, snapshot, verdicts

HEAD = "import os, platform, subprocess, sys\nfrom pathlib import Path\n"
HEAD += "core = Path(sys.argv[1], 'pkg/core.py')\n"
EDIT = "core.write_text(core.read_text().replace('LIMIT = 1', 'LIMIT = 2'))\n"
APPEND = HEAD + "core.write_text(core.read_text() + 'EXTRA = 1\\n')\n"


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("assert 'LIMIT = 1' in core.read_text()\n" + EDIT, []),
        ("core = Path('pkg/core.py')\n" + EDIT, []),
        ("core = Path(sys.argv[1], 'core.py')\n" + EDIT, ["--subdir", "pkg"]),
        ("import pkg\ncore = Path(pkg.__file__).with_name('core.py')\n" + EDIT, []),
        ("assert platform.machine() == 'aarch64'\n" + EDIT, ["--machine", "ARM64"]),
    ],
    ids=["crashes-on-a-second-run", "cwd", "subfolder", "imports-the-package", "machine"],
)
def test_a_script_gains_a_change_set_and_idempotence(root, save, body, options):
    script, before = save("fix.py", HEAD + body), snapshot(root)
    assert patches("apply", root, script, *options)[0]["files"] == ["pkg/core.py"]
    assert verdicts("apply", root, script, *options) == ["applied"]
    assert (root / "pkg/core.py").read_text() == RAISED
    assert verdicts("revert", root, script, *options) == ["applied"]
    assert snapshot(root) == before


def test_a_skipping_script_is_not_applied_until_its_switch_is_set(root, save, monkeypatch):
    script = save("fix.py", HEAD + "if not os.getenv('FIX'):\n    print('skipping'); sys.exit()\n" + EDIT)
    [entry] = patches("apply", root, script)
    assert (entry["verdict"], entry["reason"]) == ("not-applicable", "the script changed nothing: skipping")
    monkeypatch.setenv("FIX", "1")
    assert verdicts("apply", root, script) == ["applies"]


def test_one_that_stops_half_way_changes_nothing_and_later_ones_do_not_see_it(root, save):
    broken = save("broken.py", HEAD + EDIT + "raise RuntimeError('anchor not found')\n")
    before = snapshot(root)
    first, second = patches("apply", root, broken, save("fix.py", HEAD + EDIT))
    assert first["reason"] == "the script exited with 1: RuntimeError: anchor not found"
    assert (first["verdict"], second["verdict"]) == ("conflict", "applies")
    assert snapshot(root) == before


def test_scripts_and_diffs_see_each_other_in_one_copy(root, save, monkeypatch):
    copies, export = [], Folder.export
    monkeypatch.setattr(Folder, "export", lambda *args: copies.append(export(*args)))
    raised = save("raise.diff", RAISE)
    assert verdicts("check", root, raised) == ["applies"] and not copies
    last = save("last.py", HEAD + "core.write_text(core.read_text().replace('= 2', '= 3'))\n")
    assert verdicts("apply", root, save("first.py", APPEND), raised, last) == ["applies"] * 3
    assert (root / "pkg/core.py").read_text() == CORE.replace("= 1", "= 3") + "EXTRA = 1\n"
    assert len(copies) == 1


def test_an_appending_script_runs_once_even_if_the_file_is_edited_elsewhere(root, save):
    script = save("append.py", APPEND)
    assert verdicts("apply", root, script, script) == ["applies", "applied"]
    make_tree(root, {"pkg/core.py": RAISED + "EXTRA = 1\n"})
    assert verdicts("apply", root, script) == ["applied"]
    make_tree(root, {"pkg/core.py": CORE})  # reinstalled
    assert verdicts("apply", root, script) == ["applies"]
    assert (root / "pkg/core.py").read_text() == CORE + "EXTRA = 1\n"


def test_an_edited_script_must_be_reverted_before_it_applies_again(root, save):
    verdicts("apply", root, save("append.py", APPEND))
    script = save("append.py", APPEND.replace("EXTRA", "OTHER"))
    assert "another version" in patches("apply", root, script)[0]["reason"]
    assert verdicts("revert", root, script) + verdicts("apply", root, script) == ["applied", "applies"]
    assert (root / "pkg/core.py").read_text() == CORE + "OTHER = 1\n"


def test_mode_and_line_endings_survive_a_careless_rewrite(root, save):
    make_tree(root, {"pkg/core.py": CORE.replace("\n", "\r\n")})
    (root / "pkg/core.py").chmod(0o750)
    body = "Path('new').write_text(core.read_text().replace('1', '2'))\nos.replace('new', core)\n"
    verdicts("apply", root, save("fix.py", HEAD + body))
    assert snapshot(root)["pkg/core.py"] == (RAISED.replace("\n", "\r\n").encode(), 0o750)


def test_a_check_leaves_the_tree_alone_when_the_script_lies_in_it_or_follows_a_link(root):
    (root / "pkg/alias.py").symlink_to(root / "pkg/core.py")
    make_tree(root, {"tools/fix.py": HEAD + "core = Path(__file__).parents[1] / 'pkg/alias.py'\n" + EDIT})
    assert patches("check", root, root / "tools/fix.py")[0]["files"] == ["pkg/core.py"]
    assert (root / "pkg/core.py").read_text() == CORE


def test_the_time_limit_ends_the_script_and_its_children(root, save, tmp_path):
    body = "child = subprocess.Popen(['sleep', '60'])\n"
    body += f"open({str(tmp_path / 'pid')!r}, 'w').write(str(child.pid))\n"
    [entry] = patches("check", root, save("slow.py", HEAD + body + "child.wait()\n"), "--timeout", "1")
    assert (entry["verdict"], entry["reason"]) == (
        "conflict",
        "the script was stopped at its time limit of 1 s",
    )
    command = Path("/proc", (tmp_path / "pid").read_text(), "cmdline")
    deadline = time.monotonic() + 10
    while os.path.exists(command) and command.read_bytes():
        assert time.monotonic() < deadline


def test_an_empty_root_is_an_error(tmp_path, save):
    (tmp_path / "empty").mkdir()
    assert "holds no Python package" in refused("patch", "check", tmp_path / "empty", save("fix.py", ""))
