"""What a plan says of each patch. The stacks are planned for real, and the records are those of a build."""

import json

import pytest

from sparkfleet import patches
from sparkfleet.builds.recipe import Recipe
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release.plan import Run
from sparkfleet.site.settings import Settings
from sparkfleet.site.stack import load_stack
from sparkfleet.sources import news
from tests.last_release.stored import unpack
from tests.patches.support import diff
from tests.sources.tiny import write_stack, write_wheel

FILLER = "".join(f"F{number} = 0\n" for number in range(8))
TUNING = f"{FILLER}NEAR = 1\nBLOCK = 64\n{FILLER}LAST = 1\n"
PATH = "vllm/tuning.py"
SCRIPT = """
import pathlib, re, sys
file = pathlib.Path(sys.argv[1], "vllm/tuning.py")
file.write_text(re.sub(r"BLOCK = (\\d+)", lambda found: f"BLOCK = {2 * int(found[1])}", file.read_text()))
"""


def replacing(old, new, text=TUNING):
    return diff(PATH, text, text.replace(old, new))


BLOCK = replacing("BLOCK = 64", "BLOCK = 128")
LAST = replacing("LAST = 1", "LAST = 2")


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "cache"))

    def plan(listed, text=TUNING, expect="applies"):
        """The stack, and what the patch role makes of it."""
        folder = tmp_path / f"stack-{len(list(tmp_path.iterdir()))}"
        wheel = write_wheel(folder, "vllm", "2.0", {"vllm/__init__.py": "", PATH: text})
        tables = ""
        for name, content in listed.items():
            (folder / name).write_text(content)
            tables += f'[[patches]]\npath = "{name}"\nsource = "vllm"\nexpect = "{expect}"\n'
        stack = load_stack(write_stack(folder, [wheel], tables=tables))
        cluster = Cluster("lab", stack, {"spark-1": Settings.model_construct()}, [])
        [patched] = patches.series.plan(Run([cluster], dry=True))
        return stack, patched

    return plan


@pytest.fixture
def told(planned):
    def tell(before, after, **bump):
        stack, served = planned(before)
        record = Recipe(stack, served.edits, served.patches).record()
        return shown(json.loads(json.dumps(record)), planned(after, **bump)[1])

    return tell


def shown(record, patched):
    """Each line up to its reason, with the lines that its diff adds."""
    found = []
    for line in news.since(record, patched):
        text = line.text.replace(record["id"], "R").partition(":")[0]
        added = [row[1:] for row in line.diff.splitlines() if row[0] == "+" and row[1:2] != "+"]
        assert line.is_news or not added
        found.append((text, *added))
    return found


def test_only_what_is_added_changed_or_dropped_is_shown_in_full(told):
    def adding(name, value):
        return diff(f"vllm/{name}.py", None, f"{name} = {value}\n")

    before = {"same.diff": BLOCK, "edited.diff": adding("a", 1), "dropped.diff": adding("b", 1)}
    after = {"same.diff": BLOCK, "edited.diff": adding("a", 2), "added.diff": adding("c", 1)}
    assert told(before, after) == [
        ("same.diff applies as in release R",),
        ("patch vllm with edited.diff, which has changed", "a = 2"),
        ("patch vllm with added.diff, which is new", "c = 1"),
        ("drop dropped.diff from vllm. This was its change", "b = 1"),
    ]


def test_a_patch_is_the_same_at_other_lines_also_if_it_was_refreshed(told):
    moved = f"import os\n\n{TUNING}"
    same = [("a.diff applies as in release R",)]
    assert told({"a.diff": BLOCK}, {"a.diff": BLOCK}, text=moved) == same
    assert (
        told({"a.diff": BLOCK}, {"a.diff": replacing("BLOCK = 64", "BLOCK = 128", moved)}, text=moved) == same
    )


def test_a_patch_is_the_same_after_a_new_one_in_its_file_and_under_a_new_name(told):
    assert told({"a.diff": LAST}, {"new.diff": BLOCK, "b.diff": LAST}) == [
        ("patch vllm with new.diff, which is new", "BLOCK = 128"),
        ("b.diff applies as a.diff does in release R",),
    ]


@pytest.mark.parametrize("text", [TUNING, f"import os\n{TUNING}"])
def test_the_same_line_in_another_place_is_a_change(told, text):
    before = replacing("NEAR = 1\n", "NEAR = 1\nFAST = 1\n")
    after = replacing("LAST = 1\n", "LAST = 1\nFAST = 1\n")
    assert told({"a.diff": before}, {"a.diff": after}, text=text) == [
        ("patch vllm with a.diff, which has changed", "FAST = 1")
    ]


def test_a_script_has_changed_if_its_result_has(told):
    listed = {"double.py": SCRIPT}
    same = [("double.py applies as in release R",)]
    assert told(listed, listed, text=TUNING.replace("NEAR = 1", "NEAR = 2")) == same
    assert told(listed, {"double.py": f"# A comment.\n{SCRIPT}"}) == same
    assert told(listed, listed, text=TUNING.replace("64", "32")) == [
        ("patch vllm with double.py, which has changed", "BLOCK = 64")
    ]


def test_a_patch_that_upstream_has_merged_shows_what_it_did(told):
    merged = TUNING.replace("64", "128")
    assert told({"a.diff": BLOCK}, {"a.diff": BLOCK}, text=merged, expect="applied") == [
        ("no longer patch vllm with a.diff, which is applied", "BLOCK = 128")
    ]


def test_the_last_releases_record_gives_what_it_can_and_says_what_it_lacks(planned, tmp_path):
    node = unpack("node.tar.gz", tmp_path) / "opt/sparkfleet"
    release = json.loads((node / "state.json").read_text())["current"]["release"]
    record = json.loads((node / f"releases/{release}/release.json").read_text())
    text = "BLOCK = 64\n"

    def tell(listed):
        return shown(record, planned(listed, text)[1])

    assert tell({"change.diff": replacing("64", "128", text)}) == [
        ("change.diff applies, and its files have the same content as in release R",)
    ]
    unknown = "patch vllm with change.diff, which may have changed, as release R has no record of its diff"
    assert tell({"change.diff": replacing("64", "256", text)}) == [(unknown, "BLOCK = 256")]
    assert tell({"other.diff": diff("vllm/a.py", None, "a = 1\n")}) == [
        ("patch vllm with other.diff, which is new", "a = 1"),
        ("drop change.diff from vllm. Release R has no record of its diff",),
        ("no longer patch vllm/tuning.py of vllm, as release R does",),
    ]
