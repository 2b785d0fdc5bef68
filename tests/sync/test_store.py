"""One node's side, in a folder of this machine."""

import json
import os
import pwd
import shutil
from pathlib import Path

import pytest

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.artifacts import copies, pool, staging, store, upkeep
from sparkfleet_runtime.node.artifacts.manifest import RECORD, identify
from sparkfleet_runtime.node.artifacts.pool import Pool
from sparkfleet_runtime.node.artifacts.store import drop_page_cache, inspect, prune, verify
from sparkfleet_runtime.node.layout import MARK, Layout
from tests.sync.support import edit_in_secret, hashes, manifest, rot, stage

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
SOUND = {"complete": True, "drifted": []}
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


def stage_two(layout, source):
    first = stage(layout, source)
    (source / "config.json").write_text("{ }")
    return first, stage(layout, source)


def serve(layout, id):
    (layout.root / "state.json").write_text(
        json.dumps(state.empty() | {"format": 1, "current": {"artifact": id}})
    )


@pytest.fixture
def hashed(monkeypatch):
    names, real = [], store.sha256
    monkeypatch.setattr(store, "sha256", lambda path: names.append(path.name) or real(path))
    return names


def stage_as_the_last_release_did(layout, source):
    """Weights are hard links to the source, and the record has no ctimes."""
    files = manifest(source)
    folder = shutil.copytree(source, layout.artifact(identify(files)))
    (folder / WEIGHTS).unlink()
    os.link(source / WEIGHTS, folder / WEIGHTS)
    mtimes = {path: (folder / path).stat().st_mtime_ns for path in files}
    (folder / RECORD).write_text(json.dumps({"version": 1, "files": files, "mtimes": mtimes}))
    (folder / MARK).touch()
    return folder.name


@pytest.mark.parametrize("place", ["source", "root/artifacts/mine", "root/artifacts/0123456789abcdef"])
def test_no_edit_of_the_source_reaches_the_artifact(layout, source, tmp_path, place):
    store.home(layout).mkdir(parents=True)
    source = source.rename(tmp_path / place)
    files = manifest(source)
    assert staging.assess(layout, files, [str(source)], False)["disk_bytes"] == 1002
    id, original = stage(layout, source), hashes(source)
    (source / "config.json").write_text("edited")
    (source / WEIGHTS).write_bytes(b"n" * 1000)
    assert hashes(layout.artifact(id)) == original
    assert inspect(layout, id) == SOUND


def test_an_edit_that_keeps_size_and_mtime_is_noticed_and_only_that_file_is_read(layout, source, hashed):
    id = stage(layout, source)
    edit_in_secret(layout.artifact(id) / WEIGHTS)
    assert (inspect(layout, id)["drifted"], hashed) == ([WEIGHTS], [])
    assert (verify(layout, id), hashed) == ([WEIGHTS], ["weights.safetensors"])


def test_our_own_links_move_no_stamp(layout, source, hashed):
    first, second = stage_two(layout, source)
    assert (layout.artifact(first) / WEIGHTS).samefile(layout.artifact(second) / WEIGHTS)
    assert inspect(layout, first) == inspect(layout, second) == SOUND
    staging.begin(layout, manifest(source), [])
    assert inspect(layout, first) == SOUND
    staging.prepare(layout, {}, [])
    prune(layout, [first])
    hashed.clear()
    assert (inspect(layout, first), verify(layout, first), upkeep.assess(layout)) == (SOUND, [], None)
    assert hashed == []


def test_a_restored_backup_is_sound_and_is_stamped_anew(layout, source, tmp_path):
    id = stage(layout, source)
    restored = Layout(shutil.copytree(layout.root, tmp_path / "restored"))
    os.utime(restored.artifact(id) / WEIGHTS)
    record, dated = (restored.artifact(id) / RECORD).read_text(), restored.artifact(id).stat().st_mtime_ns
    assert inspect(restored, id)["drifted"]
    assert verify(restored, id) == []
    assert (restored.artifact(id) / RECORD).read_text() == record
    upkeep.carry_out(restored)
    assert inspect(restored, id) == SOUND
    assert restored.artifact(id).stat().st_mtime_ns == dated


def test_a_missing_or_incomplete_artifact_differs(layout, source):
    id = stage(layout, source)
    assert verify(layout, "0" * 16) == [MARK]
    (layout.artifact(id) / RECORD).unlink()
    assert verify(layout, id) == [RECORD]


def test_an_added_file_that_vllm_could_load_differs_and_is_never_removed(layout, source):
    id = stage(layout, source)
    (layout.artifact(id) / "config.json~").touch()
    assert verify(layout, id) == []
    (layout.artifact(id) / "chat_template.jinja").write_text("mine")
    assert verify(layout, id) == inspect(layout, id)["drifted"] == ["chat_template.jinja"]
    with pytest.raises(SparkfleetError, match=r"chat_template\.jinja is no part of that artifact"):
        staging.assess(layout, manifest(source), [], False)
    prune(layout, [])
    assert sorted(os.listdir(layout.artifact(id))) == ["chat_template.jinja", "config.json~"]


def test_what_the_last_release_linked_gets_a_copy_of_its_own(layout, source):
    first = stage_as_the_last_release_did(layout, source)
    (source / "config.json").write_text("{ }")
    second = stage_as_the_last_release_did(layout, source)
    assert store.folders(layout) == sorted(map(layout.artifact, (first, second)))
    assert (inspect(layout, first), verify(layout, first)) == (SOUND, [])
    assert upkeep.assess(layout) == {"hash_files": 6, "copy_files": 1, "copy_bytes": 1000}

    upkeep.carry_out(layout)
    (source / WEIGHTS).write_bytes(b"n" * 1000)
    assert upkeep.assess(layout) is None
    assert inspect(layout, first, deep=True) == inspect(layout, second, deep=True) == SOUND
    assert (layout.artifact(first) / WEIGHTS).samefile(layout.artifact(second) / WEIGHTS)


def test_what_a_link_of_the_last_release_has_spoilt_is_found_and_hashed_once(layout, source):
    id = stage_as_the_last_release_did(layout, source)
    edit_in_secret(source / WEIGHTS)
    assert verify(layout, id) == [WEIGHTS]
    upkeep.carry_out(layout)
    assert (inspect(layout, id)["drifted"], upkeep.assess(layout)) == ([WEIGHTS], None)


def test_a_link_that_the_last_release_left_in_the_pool_is_not_taken(layout, source):
    Pool(layout).create()
    os.link(source / WEIGHTS, Pool(layout).verified / hashes(source)[WEIGHTS])
    assert not (layout.artifact(stage(layout, source)) / WEIGHTS).samefile(source / WEIGHTS)


def test_prune_removes_only_what_we_recorded(layout, source):
    id, home = stage(layout, source), store.home(layout)
    theirs = [shutil.copytree(source, home / name) for name in ("my model", "0123456789abcdef")]
    theirs += [shutil.copytree(home / id, home / name) for name in ("backup", "fedcba9876543210")]
    assert store.folders(layout) == [home / id]
    assert prune(layout, []) == [id]
    assert sorted(home.iterdir()) == sorted(theirs)
    assert all(hashes(folder) == hashes(source) for folder in theirs)


def test_an_artifact_that_was_never_sealed_is_ours_to_prune(layout, source):
    files = manifest(source)
    copies.adopt(layout, staging.begin(layout, files, [str(source)])["places"])
    staging.assemble(layout, files)
    assert prune(layout, []) == [identify(files)]
    assert not layout.artifact(identify(files)).exists()


def test_a_folder_in_the_artifacts_place_is_not_taken_over(layout, source):
    files = manifest(source)
    theirs = shutil.copytree(source, layout.artifact(identify(files)))
    with pytest.raises(SparkfleetError, match="no record of making it"):
        staging.assess(layout, files, [str(theirs)], False)


def test_a_newer_manifest_is_refused_by_name_and_left_alone(layout, source):
    id = stage(layout, source)
    (layout.artifact(id) / RECORD).write_text('{"version": 2}')
    for step in (lambda: stage(layout, source), lambda: verify(layout, id)):
        with pytest.raises(SparkfleetError, match=f"{RECORD} has format 2.*Upgrade sparkfleet"):
            step()
    drop_page_cache(layout, id)
    (source / "config.json").write_text("{ }")
    assert prune(layout, [stage(layout, source)]) == []
    assert (layout.artifact(id) / RECORD).read_text() == '{"version": 2}'


@as_root
@pytest.mark.parametrize("make_link", [os.symlink, os.link])
@pytest.mark.parametrize("step", ["lend", "settle"])
def test_no_link_among_the_partial_files_is_followed(layout, source, make_link, step):
    outside, digest = source / WEIGHTS, hashes(source)[WEIGHTS]
    os.chown(outside, 1234, 1234)
    outside.chmod(0o640)
    Pool(layout).create()
    make_link(outside, Pool(layout).partial / digest)
    if step == "lend":
        assert pool.lend(layout, "nobody", [digest]) == {digest: 0}
    else:
        assert pool.settle(layout, {digest: 1000}, {}, None)["bad"] == [digest]
    assert (outside.stat().st_uid, outside.stat().st_mode & 0o777, outside.stat().st_size) == (
        1234,
        0o640,
        1000,
    )


@as_root
def test_files_are_lent_but_never_their_folder(layout, source):
    partial = Pool(layout).partial
    Pool(layout).create()
    shutil.chown(partial, "nobody")  # as the last release left it
    (partial / "other").symlink_to(source / WEIGHTS)
    (partial / "begun").write_text("abc")
    assert pool.lend(layout, "nobody", ["begun", "new"]) == {"begun": 3, "new": 0}
    assert (partial.stat().st_uid, sorted(os.listdir(partial))) == (0, ["begun", "new"])
    assert (partial / "new").stat().st_uid == pwd.getpwnam("nobody").pw_uid


def test_inspect_reports_missing_resized_and_touched_files(layout, source):
    id = stage(layout, source)
    folder = layout.artifact(id)
    (folder / "config.json").unlink()
    (folder / "twin.json").unlink()
    (folder / "empty").write_text("no more")
    os.utime(folder / WEIGHTS, (0, 0))
    assert inspect(layout, id) == {
        "complete": True,
        "drifted": ["config.json", "empty", WEIGHTS, "twin.json"],
    }
    assert inspect(layout, "unknown") == {"complete": False, "drifted": []}


@pytest.mark.parametrize("record", ["", "[]", '{"version": 1, "files": {}, "mtimes": {}}'])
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
    rot(layout.artifact(second), WEIGHTS)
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
