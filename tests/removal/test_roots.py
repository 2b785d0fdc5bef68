"""What goes from a root, and what stays."""

import os

import pytest

from sparkfleet_runtime.node.artifacts import store
from sparkfleet_runtime.node.artifacts.manifest import Record, identify, write_record
from sparkfleet_runtime.node.files import sha256
from sparkfleet_runtime.node.layout import MARK, Layout
from sparkfleet_runtime.node.removal import configuration, course, erasing, roots
from sparkfleet_runtime.node.system import before, root

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give folders away")
SERVICE = 54323
RELEASE = "releases/0123456789ab"
OURS = (
    f"{RELEASE}/{MARK}",
    f"{RELEASE}/venv/bin/python",
    "releases/ba9876543210/venv/half",
    "logs/build-releases-ba9876543210.log",
    "logs/check-engine.log",
    "builds/uv-0.9.0",
    "builds/store/key/wheel.whl",
    "secrets/api-key",
    "secrets/.api-key.0a1b2c3d",
    "secrets/tls.key",
    "secrets/.tls.k2_x9abc",
    "monitoring/metrics.json",
    "artifacts/.pins/model.json",
    "agent.pyz",
    "state.json",
    "cache/vllm/kernel",
)


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(path.name)
    return path


def add_model(layout, source):
    """Hard-linked from the user's folder, as version 0.1.0 did it."""
    files = {"model.safetensors": [source.stat().st_size, sha256(source)]}
    folder = layout.artifact(identify(files))
    touch(folder / MARK)
    os.link(source, folder / "model.safetensors")
    mtimes = {"model.safetensors": source.stat().st_mtime_ns}
    write_record(folder, Record(version=1, files=files, mtimes=mtimes))
    return folder


@pytest.fixture
def weights(tmp_path):
    return touch(tmp_path / "mine/weights")


@pytest.fixture
def layout(tmp_path, weights):
    layout = Layout(tmp_path / "new/root")
    root.claim(layout)
    for name in OURS:
        touch(layout.root / name)
    (layout.root / "fusions").mkdir()
    (layout.root / "fusions/current").symlink_to("gone/venv")
    (layout.root / RELEASE / "venv/link").symlink_to(weights.parent)
    for path in (layout.cache, *layout.cache.rglob("*")):
        os.chown(path, SERVICE, SERVICE)
    add_model(layout, weights)
    return layout


def clear(layout, with_models):
    roots.clear(layout, str(layout.root), with_models)


def files_in(layout):
    return {str(path.relative_to(layout.root)) for path in layout.root.rglob("*") if not path.is_dir()}


def test_models_stay_whole_and_a_later_deploy_may_use_the_root(layout, weights):
    clear(layout, with_models=False)
    assert sorted(os.listdir(layout.root)) == [root.CLAIM, "artifacts"]
    found = roots.survey(layout)
    assert not found["has_software"]
    assert found["model_bytes"] >= weights.stat().st_size
    [model] = store.folders(layout)
    assert store.inspect(layout, model.name) == {"complete": True, "drifted": []}
    assert "artifacts/.pins/model.json" in files_in(layout)
    assert root.faults(layout) == []


@pytest.mark.parametrize("runs", [[True], [False, True]])
def test_with_the_models_go_the_folders_that_we_made_and_no_others(layout, weights, tmp_path, runs):
    for with_models in runs:
        clear(layout, with_models)
    assert os.listdir(tmp_path) == ["mine"]
    assert weights.read_text() == "weights"


def test_a_root_that_the_user_made_stays(tmp_path):
    layout = Layout(tmp_path)
    root.claim(layout)
    touch(layout.agent)
    clear(layout, with_models=True)
    assert os.listdir(tmp_path) == []


def test_the_user_s_files_stay_in_all_of_our_folders_and_are_named(layout):
    [model] = store.folders(layout)
    theirs = {f"{folder}/mine" for folder in root.FOLDERS}
    theirs |= {"notes.txt", f"artifacts/{model.name}/notes.txt", "builds/edited"}
    for name in theirs:
        touch(layout.root / name)
    assert set(roots.survey(layout)["strangers"]) == {str(layout.root / name) for name in theirs}
    clear(layout, with_models=True)
    assert files_in(layout) == {*theirs, root.CLAIM}
    assert layout.cache.stat().st_uid == 0
    assert not roots.survey(layout)["has_software"]


@pytest.mark.parametrize("levels", [0, 1])
def test_the_root_may_be_the_folder_of_the_record_or_lie_in_it(layout, tmp_path, monkeypatch, levels):
    """/var/lib/sparkfleet is a likely choice for sparkfleet_root."""
    monkeypatch.setattr(before, "FOLDER", layout.root.parent if levels else layout.root)
    monkeypatch.setattr(course, "RUN", tmp_path / "run")
    monkeypatch.setattr(configuration, "remove_folders", lambda: None)
    notes = touch(layout.root / "notes.txt")
    [model] = store.folders(layout)
    course.begin(layout, [str(layout.root)])
    named = roots.survey(layout)["strangers"]
    clear(layout, with_models=False)
    course.end(layout)
    assert notes.exists()
    assert store.inspect(layout, model.name) == {"complete": True, "drifted": []}
    assert named == [str(notes)]
    assert not list(before.FOLDER.glob("before.*"))


def test_a_folder_that_is_not_ours_is_not_touched(layout):
    (layout.root / root.CLAIM).unlink()
    found = files_in(layout)
    clear(layout, with_models=True)
    assert files_in(layout) == found


def test_nothing_on_a_mount_inside_our_folders_is_deleted(layout, tmp_path, monkeypatch):
    [model] = store.folders(layout)
    mounted = [model, layout.root / "builds/store/key", layout.cache / "my disk"]
    os.chown(touch(layout.cache / "my disk/file"), SERVICE, SERVICE)
    table = tmp_path / "mountinfo"
    escaped = [str(path).replace(" ", "\\040") for path in mounted]
    table.write_text("".join(f"36 35 98:0 / {path} rw - ext4 /dev/sda rw\n" for path in escaped))
    monkeypatch.setattr(erasing, "MOUNTINFO", table)
    found = [sorted(path.iterdir()) for path in mounted]
    clear(layout, with_models=True)
    assert [sorted(path.iterdir()) for path in mounted] == found
    assert not roots.survey(layout)["has_software"]


def test_a_folder_that_was_moved_to_another_disk_keeps_its_link_and_what_else_is_there(layout, tmp_path):
    disk = store.home(layout).rename(tmp_path / "disk")
    store.home(layout).symlink_to(disk)
    touch(disk / "mine")
    clear(layout, with_models=True)
    assert os.listdir(store.home(layout)) == ["mine"]


def test_a_run_that_is_killed_at_any_deletion_is_finished_by_the_next(layout, tmp_path, monkeypatch):
    """Each run gets one deletion further."""

    class Killed(BaseException):
        pass

    def unlink(path, **options):
        real_unlink(path, **options)
        if not str(path).endswith((root.CLAIM, ".sparkfleet-manifest.json")):
            raise Killed

    real_unlink = os.unlink
    kills = 0
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink)
        while layout.root.exists():
            assert roots.survey(layout)["has_software"] or roots.survey(layout)["models"]
            try:
                clear(layout, with_models=True)
            except Killed:
                kills += 1
            assert kills < 100
    assert kills >= len(OURS)
    assert os.listdir(tmp_path) == ["mine"]
