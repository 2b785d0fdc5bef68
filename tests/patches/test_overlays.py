"""A folder of whole files as a patch."""

import re

import pytest

from sparkfleet.patches.kinds import overlay
from tests.patches.labs import FAST, WAIT, edit, entry
from tests.patches.support import CORE, RAISED, make_tree, patches, refused, snapshot, verdicts


@pytest.mark.parametrize(
    "prefix", ["pkg/", "", "files/pkg/", "usr/local/lib/python3.12/dist-packages/pkg/", "a/b/pkg/"]
)
def test_the_files_find_their_place_and_revert_takes_them_out(root, tmp_path, prefix):
    files = {f"{prefix}core.py": "\ufeff" + RAISED.replace("\n", "\r\n"), f"{prefix}new/a.py": "A = 1\r\n"}
    files |= {"README.md": "Notes.\n", "Dockerfile": "FROM x\n", f"{prefix}.env": "TOKEN=1\n"}
    folder = make_tree(tmp_path / "overlay", files)
    (root / "pkg/core.py").chmod(0o600)
    before = snapshot(root)
    [applied] = patches("apply", root, folder)
    assert (applied["verdict"], applied["files"]) == ("applies", ["pkg/core.py", "pkg/new/a.py"])
    after = snapshot(root)
    assert (after["pkg/core.py"], after["pkg/new/a.py"][0]) == ((RAISED.encode(), 0o600), b"A = 1\n")
    assert verdicts("apply", root, folder) == ["applied"]
    assert verdicts("revert", root, folder) == ["applied"]
    assert snapshot(root) == before


def test_loose_files_go_to_the_subfolder_that_is_named(root, tmp_path):
    folder = make_tree(tmp_path / "overlay", {"core.py": RAISED})
    make_tree(root, {"other/core.py": CORE})
    assert "could overlay other, pkg" in refused("patch", "check", root, folder)
    assert patches("check", root, folder, "--subdir", "pkg")[0]["files"] == ["pkg/core.py"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"vllm/core.py": "", "vllm/b.py": ""}, "has no place for vllm/b.py"),
        ({"vllm/__init__.py": "", "vllm/core.py": "A = 1\n", "b.py": ""}, "has no place for"),
        ({"fix.diff": "", "pkg/core.py": RAISED}, "Name each patch in it"),
        ({".DS_Store": ""}, "holds no files"),
        ({f"pkg/{name}.py": "" for name in "abcd"}, "more than 3 files"),
    ],
)
def test_a_folder_that_is_no_overlay_of_this_tree_is_refused(root, tmp_path, monkeypatch, files, message):
    monkeypatch.setattr(overlay, "MOST_FILES", 3)
    assert message in refused("patch", "apply", root, make_tree(tmp_path / "overlay", files))


def test_files_for_a_package_that_is_not_there_are_a_conflict(root, tmp_path):
    folder = make_tree(tmp_path / "overlay", {"pkg/core.py": RAISED, "kernels/gemm.py": ""})
    assert "also overlays kernels" in patches("check", root, folder)[0]["reason"]
    make_tree(folder, {"kernels/__init__.py": ""})
    assert verdicts("check", root, folder) == ["applies"]


def test_a_link_brings_no_other_file_into_the_diff(root, tmp_path):
    folder = make_tree(tmp_path / "overlay", {"pkg/core.py": RAISED})
    (folder / "pkg/link.py").symlink_to(root / "pkg/core.py")
    assert "is a symbolic link" in refused("patch", "diff", root, folder)


def test_after_an_upgrade_it_does_not_undo_what_upstream_changed(root, tmp_path):
    folder = make_tree(tmp_path / "overlay", {"pkg/core.py": RAISED})
    assert verdicts("apply", root, folder) == ["applies"]
    make_tree(root, {"pkg/core.py": CORE})
    assert verdicts("apply", root, folder) == ["applies"]
    make_tree(root, {"pkg/core.py": CORE + "FIXED = True\n"})
    [found] = patches("apply", root, folder)
    assert (found["verdict"], "changed underneath" in found["reason"]) == ("conflict", True)
    make_tree(folder, {"pkg/core.py": RAISED + "FIXED = True\n"})
    assert verdicts("apply", root, folder) == ["applies"]


NEWER = WAIT.replace("TRIES = 3", "TRIES = 4")
OVERLAY = {"overlay/vllm/wait.py": FAST, "overlay/vllm/new.py": "A = 1\n", "overlay/vllm/__init__.py": ""}


@pytest.mark.slow
@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize(
    ("upstream", "shown"),
    [
        ({"vllm/wait.py": NEWER}, "+TRIES = 4"),
        ({"vllm/wait.py": WAIT, "vllm/new.py": "B = 1\n"}, "+B = 1"),
        ({"vllm/wait.py": WAIT, "vllm/__init__.py": "C = 1\n"}, "+C = 1"),
        ({"vllm/pause.py": WAIT}, "-TRIES = 3"),
    ],
)
def test_a_bump_shows_what_upstream_changed_underneath(lab, upstream, shown, is_recorded):
    lab.carry(OVERLAY, entry("overlay"))
    if not is_recorded:
        lab.stack.write_text(re.sub(r'(?m)^(\[patches.replaces|"vllm/).*\n', "", lab.stack.read_text()))
    assert ("replaces" in lab.stack.read_text()) == is_recorded
    assert lab.deployed() == {"vllm/wait.py": FAST, "vllm/new.py": "A = 1\n"}
    lab.release("2.0", upstream)
    said = lab.run("bump", "vllm==2.0", "--write", status=1)
    assert "changed underneath it" in said and f"\n  {shown}\n" in said


@pytest.mark.slow
def test_a_version_that_is_edited_by_hand_gets_past_no_record(lab):
    lab.carry(OVERLAY, "")
    lab.release("2.0", {"vllm/wait.py": NEWER})
    lab.stack.write_text(lab.stack.read_text().replace('"1.0"', '"2.0"') + entry("overlay"))
    lab.run("stack", "lock", "gb10")
    said = lab.run("stack", "check", "gb10", status=1)

    edit(lab.stacks / "overlay/vllm/wait.py", "TRIES = 3", "TRIES = 4")
    line = re.compile('"vllm/wait.py" = .*')
    lab.stack.write_text(line.sub(line.search(said)[0], lab.stack.read_text()))
    assert lab.deployed()["vllm/wait.py"] == FAST.replace("TRIES = 3", "TRIES = 4")


@pytest.mark.slow
def test_a_bump_that_leaves_its_files_alone_goes_through(lab):
    lab.carry(OVERLAY, entry("overlay"))
    before = lab.stack.read_text()
    lab.release("2.0", {"vllm/wait.py": WAIT, "vllm/other.py": ""})
    lab.run("bump", "vllm==2.0", "--write")
    assert lab.stack.read_text() == before.replace('"1.0"', '"2.0"')
