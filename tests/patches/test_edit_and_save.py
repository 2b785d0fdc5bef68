"""`sparkfleet patch edit` and `save` on the pinned version."""

import shutil

import pytest

from sparkfleet.packages.archives import fetch
from sparkfleet.patches.workspace import opening
from tests.patches.labs import ENGINE, FAST, HEAD, WAIT, edit, entry, publish
from tests.patches.support import diff, make_tree, snapshot
from tests.sources.repositories import commit

pytestmark = pytest.mark.slow

POLL = "Poll sooner\n\nA second is long.\n\n" + diff("vllm/wait.py", WAIT, FAST)
RENAME = """\
import sys
from pathlib import Path

file = Path(sys.argv[1], "vllm/wait.py")
file.write_text(file.read_text().replace('"wait"', '"sleep"'))
"""


def test_an_edit_without_git_becomes_a_patch_in_the_stack(lab):
    lab.carry({})
    assert f"cd '{lab.tree}'" in lab.run("patch", "edit", "vLLM")
    edit(lab.tree / "vllm/wait.py", "POLL = 1.0", "POLL = 0.01")
    make_tree(lab.tree, {"vllm/new é.py": "NEW = 1\n", "vllm/__pycache__/a.pyc": "", ".env": "TOKEN=1\n"})
    said = lab.run("patch", "save", "-m", "vLLM: poll sooner; $(id)")
    assert "Left out, as git ignores them: .env." in said
    assert lab.stack.read_text() == HEAD + ENGINE + entry("patches/vllm-poll-sooner-id.diff")
    assert lab.deployed() == {"vllm/wait.py": FAST, "vllm/new é.py": "NEW = 1\n"}
    assert lab.subjects() == ["vllm 1.0", "vLLM: poll sooner; $(id)"]
    assert "Nothing to save" in lab.run("patch", "save")


def test_each_patch_is_a_commit_and_only_what_was_changed_is_written(lab, monkeypatch):
    lab.carry({"poll.diff": POLL, "scripts/rename.py": RENAME})
    before = snapshot(lab.stacks)
    lab.run("patch", "edit", "vllm")
    assert lab.subjects() == ["vllm 1.0", "Poll sooner", "scripts/rename.py"]
    assert "Nothing to save" in lab.run("patch", "save")
    assert snapshot(lab.stacks) == before

    monkeypatch.chdir(lab.tree / "vllm")
    edit(lab.tree / "vllm/wait.py", "0.01", "0.02")
    assert "poll.diff  refreshed" in lab.run("patch", "save", "--into", "poll")
    assert lab.listed() == ["poll.diff", "scripts/rename.py"]
    assert (lab.stacks / "poll.diff").read_text().startswith("Poll sooner\n\nA second is long.\n\ndiff")
    assert lab.deployed() == {"vllm/wait.py": FAST.replace("0.01", "0.02").replace('"wait"', '"sleep"')}


def test_a_changed_script_becomes_a_diff_and_its_file_stays(lab):
    lab.carry({"scripts/rename.py": RENAME}, entry("scripts/rename.py", "timeout = 30\n"))
    lab.run("patch", "edit", "vllm")
    edit(lab.tree / "vllm/wait.py", '"sleep"', '"nap"')
    lab.git("commit", "--all", "--amend", "--no-edit")
    assert "takes the place of scripts/rename.py" in lab.run("patch", "save")
    assert lab.stack.read_text() == HEAD + entry("patches/rename-1.0.diff") + ENGINE
    assert (lab.stacks / "scripts/rename.py").read_text() == RENAME
    assert lab.deployed() == {"vllm/wait.py": WAIT.replace('"wait"', '"nap"')}


@pytest.mark.parametrize(("bom", "ending"), [("", "\n"), ("\ufeff", "\r\n")])
def test_commits_are_reordered_dropped_and_added_and_comments_follow_their_entries(lab, bom, ending):
    publish(lab.wheels, "other", "1.0", {"other/__init__.py": ""})
    files = {f"{name}.diff": diff(f"vllm/{name}.py", None, "A = 1\n") for name in "abc"}
    files["other.diff"] = diff("other/new.py", None, "A = 1\n")
    a, b, c = (f"\n# About {name}.{entry(f'{name}.diff')}" for name in "abc")
    other = entry("other.diff").replace("vllm", "other")
    sources = '\n[sources.other]\nversion = "1.0"\n'
    lab.carry(files, sources + a + other + b + c)
    lab.stack.write_bytes((bom + lab.stack.read_text().replace("\n", ending)).encode())
    lab.run("patch", "edit", "vllm")
    first, _, last = lab.git("rev-list", "--reverse", "upstream..").split()
    lab.git("reset", "--hard", "upstream")
    lab.git("cherry-pick", last)
    lab.git("mv", "vllm/wait.py", "vllm/pause.py")
    lab.git("commit", "-m", "Pause\n\n--- a/x\n+++ b/x\nOnly in this: text")
    lab.git("cherry-pick", first)

    assert "b.diff" in lab.run("patch", "save").partition("dropped")[0]
    wanted = HEAD + sources + c + other + entry("patches/vllm-pause.diff") + a + ENGINE
    assert lab.stack.read_bytes() == (bom + wanted.replace("\n", ending)).encode()
    assert (lab.stacks / "b.diff").exists()
    moved = {"vllm/wait.py": None, "vllm/pause.py": WAIT}
    assert lab.deployed() == moved | {"vllm/a.py": "A = 1\n", "vllm/c.py": "A = 1\n"}


def test_a_list_of_inline_tables_is_edited_too(lab):
    lab.carry({"poll.diff": POLL})
    inline = 'patches = [\n  {path = "poll.diff", source = "vllm"},  # Ours.\n]\n'
    lab.stack.write_text(inline + HEAD)
    lab.run("patch", "edit", "vllm")
    make_tree(lab.tree, {"vllm/new.py": "NEW = 1\n"})
    lab.run("patch", "save")
    assert lab.listed() == ["poll.diff", "patches/vllm-change-new.py.diff"]
    assert "# Ours." in lab.stack.read_text()


def test_a_new_description_is_saved(lab):
    lab.carry({"poll.diff": POLL})
    lab.run("patch", "edit", "vllm")
    lab.git("commit", "--amend", "-m", "Poll often\n\nPatch: poll.diff")
    lab.run("patch", "save")
    assert (lab.stacks / "poll.diff").read_text().startswith("Poll often\n\ndiff")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"vllm/wait.py": "def broken(:\n"}, "would not compile"),
        ({"vllm/notes.txt": "<<<<<<< HEAD\n"}, "leaves conflict markers"),
        ({"vllm/wait.py": FAST, "tests/test_wait.py": "A = 1\n"}, "tests/test_wait.py, which a deploy would"),
    ],
)
def test_work_that_makes_no_good_patch_is_refused_and_can_be_mended(lab, files, message):
    lab.carry({})
    before = snapshot(lab.stacks)
    lab.run("patch", "edit", "vllm")
    make_tree(lab.tree, files)
    assert message in lab.run("patch", "save", status=1)
    assert snapshot(lab.stacks) == before
    for path, text in files.items():
        assert (lab.tree / path).read_text() == text
        (lab.tree / path).unlink()
    make_tree(lab.tree, {"vllm/wait.py": FAST})
    lab.run("patch", "save")
    assert (len(lab.listed()), lab.deployed()) == (1, {"vllm/wait.py": FAST})


def test_unsaved_work_outlives_another_edit_and_a_change_to_the_stack(lab):
    lab.carry({"poll.diff": POLL})
    lab.run("patch", "edit", "vllm")
    make_tree(lab.tree, {"vllm/new.py": "NEW = 1\n"})
    assert "open already" in lab.run("patch", "edit", "vllm")
    lab.release("2.0", {"vllm/wait.py": WAIT})
    assert "not saved" in lab.run("patch", "edit", "vllm==2.0", status=1)

    edit(lab.stacks / "poll.diff", "0.01", "0.5")
    assert "patch edit vllm --restart" in lab.run("patch", "save", status=1)
    assert "on the branch earlier-1" in lab.run("patch", "edit", "vllm", "--restart")
    assert not (lab.tree / "vllm/new.py").exists()
    lab.git("cherry-pick", "earlier-1")
    lab.run("patch", "save")
    assert lab.deployed() == {"vllm/wait.py": FAST.replace("0.01", "0.5"), "vllm/new.py": "NEW = 1\n"}


@pytest.mark.parametrize("command", [("edit", "vllm"), ("save",)])
def test_a_file_that_is_saved_while_a_command_runs_is_kept(lab, monkeypatch, command):
    def slow_fetch(*args):
        make_tree(lab.tree, {"vllm/wait.py": FAST})
        return fetch(*args)

    lab.carry({})
    lab.run("patch", "edit", "vllm")
    if command == ("save",):
        make_tree(lab.tree, {"vllm/new.py": "NEW = 1\n"})
    monkeypatch.setattr(opening, "fetch", slow_fetch)
    assert "on the branch earlier-1" in lab.run("patch", *command)
    assert lab.git("show", "earlier-1:vllm/wait.py") == FAST


def test_a_look_at_upstream_drops_no_patch(lab):
    lab.carry({"poll.diff": POLL})
    lab.run("patch", "edit", "vllm")
    lab.git("checkout", "upstream")
    assert "not on the branch patches" in lab.run("patch", "save", status=1)
    assert lab.listed() == ["poll.diff"]


def test_newcomers_mistakes(lab):
    lab.carry({"poll.diff": POLL})
    assert "patch edit SOURCE` first" in lab.run("patch", "save", status=2)
    assert "Did you mean vllm?" in lab.run("patch", "edit", "vlm", status=2)
    make_tree(lab.tree, {"mine.txt": "Keep this.\n"})
    assert "is in the way" in lab.run("patch", "edit", "vllm", status=2)
    (lab.tree / "mine.txt").unlink()
    lab.run("patch", "edit", "vllm")
    assert "no uncommitted work" in lab.run("patch", "save", "-m", "Nothing", status=2)
    (lab.tree / "vllm/link.py").symlink_to("wait.py")
    assert "a patch carries only files" in lab.run("patch", "save", status=2)
    (lab.tree / "vllm/link.py").unlink()
    make_tree(lab.tree, {"vllm/new.py": ""})
    assert "The tree has poll.diff" in lab.run("patch", "save", "--into", "pol", status=2)


def test_two_stacks_are_open_at_once_in_a_lab_that_is_a_repository(lab):
    lab.carry({"poll.diff": POLL})
    for suffix in (".toml", ".lock"):
        shutil.copy(lab.stack.with_suffix(suffix), lab.stacks / f"next{suffix}")
    commit(lab.folder, {})
    for name in ("gb10", "next"):
        lab.run("patch", "edit", "vllm", "--stack", name)
        edit(lab.folder / f"edits/{name}-vllm/vllm/wait.py", "TRIES = 3", f"TRIES = {len(name)} + 1")
    assert lab.git("-C", lab.folder, "status", "--porcelain") == ""
    assert "gb10-vllm, next-vllm" in lab.run("patch", "save", status=2)
    assert "stays for gb10" in lab.run("patch", "save", "--stack", "next", "--into", "poll.diff")
    assert lab.deployed() == {"vllm/wait.py": FAST}
    assert lab.deployed("next") == {"vllm/wait.py": FAST.replace("TRIES = 3", "TRIES = 4 + 1")}


def test_a_fork_keeps_its_bytes_whatever_its_attributes_say(lab, tmp_path):
    files = {"pyproject.toml": '[build-system]\nrequires = []\n[project]\nname = "vllm"\nversion = "1"\n'}
    files |= {"vllm/wait.py": WAIT, ".gitattributes": "*.py text eol=crlf\n", "csrc/gemm.cu": "int a;\n"}
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork/link").symlink_to("vllm")
    pin = commit(tmp_path / "fork", files)
    lab.stack.write_text(HEAD.replace('version = "1.0"', f'git = "{tmp_path / "fork"}"\ncommit = "{pin}"'))
    lab.run("stack", "lock", "gb10")
    lab.run("patch", "edit", "vllm")
    make_tree(lab.tree, {"csrc/gemm.cu": "int b;\r\n", "tests/test_a.py": "A = 1\n"})
    lab.run("patch", "save")
    assert lab.deployed() == {"csrc/gemm.cu": "int b;\r\n", "tests/test_a.py": "A = 1\n"}
