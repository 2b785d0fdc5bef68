"""A bump that conflicts, and `patch edit` and `save` to get through it."""

import json
import re
import shlex
import shutil

import pytest

from tests.patches.labs import ENGINE, FAST, HEAD, WAIT, edit, entry, publish
from tests.patches.support import diff, snapshot

pytestmark = pytest.mark.slow

POLL = diff("vllm/wait.py", WAIT, FAST)
NAME = diff("vllm/wait.py", FAST, FAST.replace('"wait"', '"sleep"'))
SCRIPT = """\
import sys
from pathlib import Path

file = Path(sys.argv[1], "vllm/wait.py")
assert "POLL = 1.0" in file.read_text()
file.write_text(file.read_text().replace("POLL = 1.0", "POLL = 0.01"))
"""
SLOWER = WAIT.replace("POLL = 1.0", "POLL = 2.0").replace("import time", "import time  # 2.0")
MERGED = SLOWER.replace("POLL = 2.0", "POLL = 0.01")
MARKERS = re.compile(r"<<<<<<< .*\n((?s:.*?))\|{7} .*\n((?s:.*?))=======\n((?s:.*?))>>>>>>> .*\n")


def take_ours(lab):
    """Returns the three sides of the one conflict."""
    file = lab.tree / "vllm/wait.py"
    [sides] = MARKERS.findall(file.read_text())
    file.write_text(MARKERS.sub(r"\3", file.read_text()))
    return sides


@pytest.mark.parametrize(
    ("name", "files", "saved"),
    [
        ("poll.diff", {"poll.diff": POLL}, "poll.diff"),
        ("scripts/poll.py", {"scripts/poll.py": SCRIPT}, "patches/poll-2.0.diff"),
        ("overlay", {"overlay/vllm/wait.py": FAST}, "patches/overlay-2.0.diff"),
    ],
)
def test_every_kind_of_patch_is_merged_three_ways_and_saved_with_the_bump(lab, name, files, saved):
    lab.carry(files, entry(name))
    lab.release("2.0", {"vllm/wait.py": SLOWER})
    before = snapshot(lab.stacks)
    command = re.search("`sparkfleet (.*?)`", lab.run("bump", "vllm==2.0", "--write", status=1))[1]
    assert f"{name} conflicts in" in lab.run(*shlex.split(command), status=1)
    assert "vllm/wait.py: resolve" in lab.run("patch", "save", status=1)
    assert snapshot(lab.stacks) == before

    assert take_ours(lab) == ("POLL = 2.0\n", "POLL = 1.0\n", "POLL = 0.01\n")
    lab.run("patch", "save")
    assert lab.stack.read_text() == HEAD.replace("1.0", "2.0") + entry(saved) + ENGINE
    assert lab.deployed() == {"vllm/wait.py": MERGED}
    assert "# Conflicts" not in (lab.stacks / saved).read_text()


def test_a_stack_that_shares_the_file_keeps_it(lab):
    lab.carry({"patches/poll.diff": POLL, "patches/name.diff": NAME})
    shutil.copy(lab.stack.with_suffix(".lock"), lab.stacks / "stable.lock")
    (lab.stacks / "stable.toml").write_text(HEAD + entry("./patches/../patches/poll.diff"))
    lab.release("2.0", {"vllm/wait.py": SLOWER})
    lab.run("patch", "edit", "vllm==2.0", status=1)
    take_ours(lab)
    lab.git("add", "--all")
    lab.git("rebase", "--continue")
    assert "which stays for stable" in lab.run("patch", "save")
    assert lab.listed() == ["patches/poll-2.0.diff", "patches/name.diff"]
    assert (lab.stacks / "patches/name.diff").read_text() == NAME
    assert lab.deployed() == {"vllm/wait.py": MERGED.replace('"wait"', '"sleep"')}
    assert lab.deployed("stable") == {"vllm/wait.py": FAST}


def test_save_stops_at_each_conflict_in_turn(lab):
    lab.carry({"poll.diff": POLL, "name.diff": NAME})
    lab.release("2.0", {"vllm/wait.py": SLOWER.replace('"wait"', '"pause"')})
    lab.run("patch", "edit", "vllm==2.0", status=1)
    take_ours(lab)
    assert "name.diff conflicts" in lab.run("patch", "save", status=1)
    assert "name.diff conflicts" in lab.run("patch", "edit", "vllm", status=1)
    take_ours(lab)
    lab.run("patch", "save")
    assert lab.deployed() == {"vllm/wait.py": MERGED.replace('"wait"', '"sleep"')}


def test_a_patch_follows_its_file_to_a_new_place(lab):
    lab.carry({"poll.diff": POLL})
    lab.release("2.0", {"vllm/engine/pause.py": WAIT})
    lab.run("patch", "edit", "vllm==2.0")
    lab.run("patch", "save")
    assert lab.deployed() == {"vllm/engine/pause.py": FAST}


def test_a_file_that_upstream_deleted_does_not_come_back_unasked(lab):
    lab.carry({"poll.diff": POLL})
    lab.release("2.0", {})
    lab.run("patch", "edit", "vllm==2.0", status=1)
    assert "upstream no longer has it" in lab.run("patch", "save", status=1)
    (lab.tree / "vllm/wait.py").unlink()
    assert "poll.diff  dropped" in lab.run("patch", "save")
    assert (lab.listed(), lab.deployed()) == ([], {})


def test_an_aborted_merge_saves_nothing_and_can_begin_again(lab):
    lab.carry({"poll.diff": POLL})
    lab.release("2.0", {"vllm/wait.py": SLOWER})
    before = snapshot(lab.stacks)
    lab.run("patch", "edit", "vllm==2.0", status=1)
    lab.git("rebase", "--abort")
    assert "was aborted" in lab.run("patch", "save", status=1)
    assert snapshot(lab.stacks) == before
    assert "poll.diff conflicts" in lab.run("patch", "edit", "vllm==2.0", status=1)


def test_a_bump_that_fails_otherwise_writes_no_patch(lab):
    lab.carry({"poll.diff": POLL})
    lab.release("2.0", {"vllm/wait.py": SLOWER, "vllm/api.py": ""})
    before = snapshot(lab.stacks)
    lab.run("patch", "edit", "vllm==2.0", status=1)
    take_ours(lab)
    assert "the plugin needs" in lab.run("patch", "save", status=1)
    assert snapshot(lab.stacks) == before
    assert (lab.tree / "vllm/wait.py").read_text() == MERGED


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_version_that_was_edited_by_hand_is_merged_too(lab, is_locked):
    lab.carry({"scripts/poll.py": SCRIPT})
    lab.release("2.0", {"vllm/wait.py": SLOWER})
    edit(lab.stack, '"1.0"', '"2.0"')
    options = []
    if is_locked:
        lab.run("stack", "lock", "gb10")
        assert "with --from" in lab.run("patch", "edit", "vllm", status=1)
        options = ["--from", "1.0"]
    assert "conflicts in" in lab.run("patch", "edit", "vllm", *options, status=1)
    take_ours(lab)
    lab.run("patch", "save")
    assert lab.deployed() == {"vllm/wait.py": MERGED}


def test_diffs_for_an_unknown_version_are_merged_by_their_own_context(lab):
    older = WAIT.replace("POLL = 1.0", "POLL = 5.0")
    sooner = FAST.replace("0.01", "0.001")
    lab.carry({"a.diff": diff("vllm/wait.py", older, FAST), "b.diff": diff("vllm/wait.py", FAST, sooner)})
    assert "`sparkfleet patch edit vllm`" in lab.run("stack", "check", "gb10", status=1)
    lab.run("patch", "edit", "vllm", status=1)
    assert take_ours(lab) == ("POLL = 1.0\n", "POLL = 5.0\n", "POLL = 0.01\n")
    assert "b.diff" not in lab.run("patch", "save")
    assert lab.deployed() == {"vllm/wait.py": sooner}


def test_a_placement_with_fuzz_is_accepted_for_one_version_at_a_time(lab):
    def accept(said):
        ids.append(re.search(r'accept = \["(\w+)"\]', said)[1])
        lab.stack.write_text(HEAD + entry("poll.diff", f"accept = {json.dumps(ids)}\n"))

    ids = []
    lab.carry({"poll.diff": POLL.replace(" import time", " import os, time")})
    accept(lab.run("stack", "check", "gb10", status=1))
    assert lab.deployed() == {"vllm/wait.py": FAST}
    lab.release("2.0", {"vllm/wait.py": WAIT + "NEW = 1\n"})
    accept(lab.run("bump", "vllm==2.0", "--write", status=1))
    lab.run("bump", "vllm==2.0", "--write")
    assert lab.deployed() == {"vllm/wait.py": FAST + "NEW = 1\n"}


def test_a_diff_that_holds_more_than_the_wheel_is_not_overwritten(lab):
    whole = POLL + diff("tests/test_wait.py", None, "A = 1\n")
    lab.carry({"pr.diff": whole})
    lab.release("2.0", {"vllm/wait.py": SLOWER})
    lab.run("patch", "edit", "vllm==2.0", status=1)
    take_ours(lab)
    lab.run("patch", "save")
    assert (lab.listed(), (lab.stacks / "pr.diff").read_text()) == (["pr-2.0.diff"], whole)


def test_a_bump_drops_what_was_merged_of_any_kind_and_nothing_else(lab):
    files = {"scripts/poll.py": SCRIPT, "name.diff": NAME, "overlay/vllm/new.py": "NEW = 1\n"}
    files["mine.diff"] = diff("vllm/mine.py", None, "MINE = 1\n")
    lab.carry(files, "".join(map(entry, ["scripts/poll.py", "name.diff", "mine.diff", "overlay"])))
    lab.release("1.1", {"vllm/wait.py": FAST.replace('"wait"', '"sleep"'), "vllm/new.py": "NEW = 1\n"})
    assert "Add --drop-merged" in lab.run("bump", "vllm==1.1", "--write", status=1)
    report = json.loads(lab.run("bump", "vllm==1.1", "--drop-merged", "--write", "--json"))
    assert report["dropped"] == ["scripts/poll.py", "name.diff", "overlay"]
    assert lab.stack.read_text() == HEAD.replace("1.0", "1.1") + entry("mine.diff") + ENGINE
    assert lab.deployed() == {"vllm/mine.py": "MINE = 1\n"}
    assert all((lab.stacks / path).exists() for path in files)


def test_a_bump_says_what_requires_each_new_package(lab):
    lab.carry({})
    lab.release("2.0", {}, "Requires-Dist: Helper_Lib[fast]\nRequires-Dist: leaf\n")
    needs = 'Provides-Extra: fast\nRequires-Dist: leaf\nRequires-Dist: deep; extra == "fast"\n'
    publish(lab.wheels, "helper_lib", "1.0", needs=needs)
    for name in ("leaf", "deep", "ours"):
        publish(lab.wheels, name, "1.0")
    edit(lab.stack, "format = 1", 'format = 1\nrequires = ["ours"]')
    rows = [re.split("  +", line) for line in lab.run("bump", "vllm==2.0").split("\n\n")[1].splitlines()]
    assert rows[1:] == [
        ["deep", "-", "1.0", "helper-lib"],
        ["helper-lib", "-", "1.0", "vllm"],
        ["leaf", "-", "1.0", "helper-lib, vllm"],
        ["ours", "-", "1.0", "the stack"],
        ["vllm", "1.0", "2.0"],
    ]
