"""Whether a release on a node is what its name says, and what may be removed there."""

import base64
import hashlib
import json
import os
import subprocess
import sys

import pytest

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import fusions, state
from sparkfleet_runtime.node.builds import contents, mending, releases, store
from sparkfleet_runtime.node.builds.job import Job
from sparkfleet_runtime.node.layout import MARK, Layout

SITE = "venv/lib/python3.11/site-packages"
MODULE = f"{SITE}/engine/core.py"
OLD, NEW, OTHER = "a" * 12, "b" * 12, "c" * 12
TEXT = b"SPEED = 1\n"


@pytest.fixture
def layout(tmp_path):
    (tmp_path / "logs").mkdir()
    return Layout(tmp_path)


def build(layout, id, recorded=True):
    """Without `recorded`, it is as the first sparkfleet built it."""
    folder = layout.release(id)
    for name in ("venv/bin", f"{SITE}/engine/__pycache__", f"{SITE}/engine-1.dist-info"):
        (folder / name).mkdir(parents=True)
    (folder / "venv/bin/python").symlink_to(sys.executable)
    (folder / MODULE).write_bytes(TEXT)
    (folder / SITE / "engine/__pycache__/core.cpython-311.pyc").write_bytes(b"compiled")
    (folder / SITE / "engine/odd.py").write_text("# Its wheel lists a wrong hash.\n")
    digest = base64.urlsafe_b64encode(hashlib.sha256(TEXT).digest()).decode().rstrip("=")
    rows = [f"engine/{name},sha256={digest},10\n" for name in ("core.py", "odd.py")]
    (folder / SITE / "engine-1.dist-info/RECORD").write_text("".join(rows))
    for file in (folder / SITE).glob("engine/*.py"):
        os.utime(file, (1000, 1000))
    record = {"format": 1, "id": id, "stack": "tiny", "python": "3.11", "sources": {}, "products": []}
    record |= {"patches": [], "patched": {}, "warnings": []}
    (folder / "release.json").write_text(json.dumps(record))
    os.utime(folder / "release.json", (2000, 2000))
    if recorded:
        contents.record(folder)
    (folder / MARK).touch()
    return folder


def drift(layout, id=OLD):
    return releases.inspect(layout, id)["drift"]


def keep_size_and_time(folder):
    before = (folder / MODULE).stat()
    while (folder / MODULE).stat().st_ctime_ns == before.st_ctime_ns:
        (folder / MODULE).write_bytes(b"SPEED = 9\n")
    os.utime(folder / MODULE, ns=(before.st_atime_ns, before.st_mtime_ns))


def lead_elsewhere(folder):
    (folder / "venv/bin/python").unlink()
    (folder / "venv/bin/python").symlink_to("/bin/sh")


@pytest.mark.parametrize(
    ("edit", "path"),
    [
        (keep_size_and_time, MODULE),
        (lambda folder: (folder / MODULE).unlink(), MODULE),
        (lambda folder: (folder / SITE / "sitecustomize.py").touch(), f"{SITE}/sitecustomize.py"),
        (lead_elsewhere, "venv/bin/python"),
        (
            lambda folder: next(folder.rglob("*.pyc")).write_bytes(b"other"),
            f"{SITE}/engine/__pycache__/core.cpython-311.pyc",
        ),
    ],
)
def test_any_edit_is_found_and_undone_from_another_release(layout, edit, path):
    folder = build(layout, OLD)
    build(layout, NEW)
    edit(folder)
    found = drift(layout)
    assert list(found) == [path]
    assert mending.holds(layout, found)
    mending.pack(layout, "files", found)
    mending.restore(layout, OLD, "files", found)
    assert (drift(layout), (folder / MODULE).read_bytes()) == ({}, TEXT)


def test_a_repair_keeps_the_edit_and_drops_its_bytecode(layout):
    folder = build(layout, OLD)
    (folder / MODULE).write_text("SPEED = 9\n")
    assert not mending.holds(layout, drift(layout))
    build(layout, NEW)
    mending.pack(layout, "files", drift(layout))
    mending.restore(layout, OLD, "files", drift(layout))
    assert [file.read_text() for file in layout.root.glob(f"builds/edited/*/{MODULE}")] == ["SPEED = 9\n"]
    assert not list(folder.rglob("*.pyc"))


def test_a_touch_and_new_bytecode_are_no_drift_and_are_read_only_once(layout):
    folder = build(layout, OLD)
    (folder / MODULE).touch()
    (folder / SITE / "engine/__pycache__/odd.cpython-311.pyc").touch()
    assert (drift(layout), releases.inspect(layout, OLD)["stale"]) == ({}, True)
    releases.restamp(layout, OLD)
    assert (drift(layout), releases.inspect(layout, OLD)["stale"]) == ({}, False)


def test_a_release_of_the_first_sparkfleet_is_held_to_its_wheels(layout):
    folder = build(layout, OLD, recorded=False)
    (folder / MODULE).touch()
    assert drift(layout) == {}
    (folder / MODULE).write_text("SPEED = 9\n")
    assert drift(layout) == {MODULE: hashlib.sha256(TEXT).hexdigest()}


def test_records_of_a_newer_format_are_refused_by_name(layout):
    (build(layout, OLD, recorded=False) / contents.NAME).write_text('{"format": 2}')
    with pytest.raises(SparkfleetError, match=r"contents\.json has format 2"):
        drift(layout)
    (layout.root / "fusions").mkdir()
    (layout.root / "fusions/outcome.json").write_text('{"format": 2}')
    with pytest.raises(SparkfleetError, match=r"outcome\.json has format 2"):
        fusions.survey(layout)


def test_pruning_takes_only_our_releases_that_nothing_uses(layout):
    running, deployed, unused = (build(layout, id) for id in (OLD, NEW, OTHER))
    theirs = [layout.release("0123456789ab"), layout.release(f"{OTHER}.copy")]
    for folder in theirs:
        folder.mkdir()
    (theirs[1] / MARK).touch()
    link = layout.release("d" * 12)
    link.symlink_to(theirs[1])
    (layout.root / "state.json").write_text(
        json.dumps(state.empty() | {"format": 1, "trial": {"release": NEW}})
    )
    with subprocess.Popen([running / "venv/bin/python", "-c", "input()"], stdin=subprocess.PIPE) as script:
        assert releases.prune(layout, []) == [unused.name]
        script.communicate(b"\n")
    assert set(layout.root.glob("releases/*")) == {running, deployed, link, *theirs}


def test_a_stored_build_that_has_changed_counts_as_absent(layout):
    with open(f"{store.expect(layout, 'key')}/fork.whl", "w") as file:
        file.write("compiled")
    store.accept(layout, "key")
    store.require(layout, "key").touch()
    assert store.keys(layout) == ["key"]
    store.require(layout, "key").write_text("damaged")
    assert store.keys(layout) == []


def test_a_token_in_a_wheelhouses_path_reaches_no_log_or_error(layout):
    token = "x7Kq9Zp2Lm4Vb8Nc1"
    variables = {"UV_FIND_LINKS": f"https://wheels.example/{token}/simple"}
    order = {"folder": f"releases/{OLD}", "anew": False, "python": "3.11", "uv": "1", "env": variables}
    job = Job(layout, order)
    with pytest.raises(SparkfleetError, match=r"no wheels at https://wheels\.example/\*") as failure:
        job.run("Installing", ["sh", "-c", 'echo "no wheels at $UV_FIND_LINKS"; exit 1'])
    assert token not in str(failure.value) + job.log.read_text()
