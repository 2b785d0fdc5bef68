"""One node's side, in a folder of this machine."""

import json
import os
import shutil
from pathlib import Path

import pytest

from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.transfer import copies, drop_page_cache, inspect, prune, staging
from sparkfleet_runtime.node.transfer.manifest import RECORD, identify
from sparkfleet_runtime.node.transfer.pool import Pool
from tests.sync.support import flip_last_byte, hashes

WEIGHTS = "layers/weights.safetensors"


@pytest.fixture
def layout(tmp_path):
    return Layout(tmp_path / "root")


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    (folder / "layers").mkdir(parents=True)
    for name, data in {WEIGHTS: b"w" * 1000, "config.json": b"{}", "twin.json": b"{}", "empty": b""}.items():
        (folder / name).write_bytes(data)
        (folder / name).chmod(0o644)
    return folder


def manifest(folder):
    return {path: [(folder / path).stat().st_size, digest] for path, digest in hashes(folder).items()}


def stage(layout, folder):
    files = manifest(folder)
    copies.adopt(layout, staging.begin(layout, files, [str(folder)])["places"])
    staging.assemble(layout, files)
    staging.seal(layout, files)
    return identify(files)


def stage_two(layout, source):
    first = stage(layout, source)
    (source / "config.json").write_text("{ }")
    return first, stage(layout, source)


def serve(layout, id):
    (layout.root / "state.json").write_text(json.dumps(state.empty() | {"current": {"artifact": id}}))


def test_weights_are_shared_with_the_source_but_its_edits_do_not_reach_the_artifact(layout, source):
    id, original = stage(layout, source), hashes(source)
    assert (layout.artifact(id) / WEIGHTS).samefile(source / WEIGHTS)
    (source / "config.json").write_text("edited")
    assert hashes(layout.artifact(id)) == original
    assert inspect(layout, id) == {"complete": True, "drifted": []}


def test_inspect_reports_missing_resized_and_touched_files(layout, source):
    id = stage(layout, source)
    folder = layout.artifact(id)
    (folder / "config.json").unlink()
    (folder / "empty").write_text("no more")
    os.utime(folder / WEIGHTS, (0, 0))
    assert inspect(layout, id) == {"complete": True, "drifted": ["config.json", "empty", WEIGHTS]}
    assert inspect(layout, "unknown") == {"complete": False, "drifted": []}


@pytest.mark.parametrize("record", ["", "[]", '{"version": 2}', '{"version": 1, "files": {}, "mtimes": {}}'])
def test_an_unusable_manifest_is_rebuilt_from_the_files(layout, source, record):
    id, files = stage(layout, source), manifest(source)
    (layout.artifact(id) / RECORD).write_text(record)
    assert not inspect(layout, id)["complete"]
    assert staging.assess(layout, files, [], False)["disk_bytes"] == 0


def test_only_missing_bytes_count_against_free_space(layout, source):
    stage(layout, source)
    (source / "new.safetensors").write_bytes(b"n" * 500)
    files, pool = manifest(source), Pool(layout)
    pool.create()
    (pool.partial / files["new.safetensors"][1]).write_bytes(b"n" * 200)
    needs = staging.assess(layout, files, [], False)
    assert (needs["fetch_bytes"], needs["reuse_bytes"], needs["disk_bytes"]) == (300, 1002, 300)

    (pool.partial / "of another artifact").write_bytes(b"x" * 100)
    assert staging.assess(layout, files, [], False)["disk_bytes"] == 200
    staging.prepare(layout, files, [])
    assert list(pool.received().values()) == [200]


def test_damage_stays_known_and_its_repair_reaches_artifacts_that_share_the_file(layout, source, tmp_path):
    first, second = stage_two(layout, source)
    good = shutil.copytree(source, tmp_path / "good")
    path = layout.artifact(second) / WEIGHTS
    before = path.stat()
    flip_last_byte(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert staging.assess(layout, manifest(good), [], False) is None

    staging.prepare(layout, manifest(good), staging.assess(layout, manifest(good), [], True)["damaged"])
    assert inspect(layout, second)["drifted"] == [WEIGHTS]
    stage(layout, good)
    assert [inspect(layout, id, deep=True)["drifted"] for id in (first, second)] == [[], []]


def test_prune_spares_the_kept_and_the_serving(layout, source):
    first, second = stage_two(layout, source)
    serve(layout, first)
    assert prune(layout, [second]) == []
    assert prune(layout, []) == [second]
    assert not layout.artifact(second).exists()
    assert inspect(layout, first, deep=True) == {"complete": True, "drifted": []}


def test_a_sync_drops_the_page_cache_except_for_what_is_serving(layout, source, monkeypatch):
    first, second = stage_two(layout, source)
    serve(layout, first)
    dropped = []
    monkeypatch.setattr(
        os, "posix_fadvise", lambda fd, *_: dropped.append(Path(f"/proc/self/fd/{fd}").resolve())
    )
    for id, expected in ((first, []), (second, [layout.artifact(second) / "config.json"])):
        Pool(layout).create()
        staging.seal(layout, manifest(layout.artifact(id)))
        assert dropped == expected
    drop_page_cache(layout, first)
    assert layout.artifact(first) / WEIGHTS in dropped
