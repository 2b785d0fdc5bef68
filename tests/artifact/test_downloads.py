"""The check and the sync use what a download left beside the model."""

import os
import shutil

import pytest
from click.testing import CliRunner

from sparkfleet.__main__ import main
from sparkfleet_runtime.artifact import ArtifactError, check
from sparkfleet_runtime.artifact.downloads import snapshot_in
from sparkfleet_runtime.node.artifacts.survey import survey
from tests.artifact.plain import SHARDS, write_plain
from tests.artifact.support import CONFIG, as_cached, as_downloaded, assert_listed, editing


@pytest.fixture(params=[as_cached, as_downloaded])
def model(request, tmp_path):
    folder = write_plain(tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return request.param(folder)


def verdicts(folder):
    """The problems and warnings of the deep check, and those of a sync."""
    report, found = check(folder, deep=True), survey(str(folder), None)
    return [(report.problems, report.warnings), (found["problems"], found["warnings"])]


def spoil(path):
    with path.open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"x" * 100)


def test_a_sound_download(model):
    assert verdicts(model) == [([], [])] * 2


def test_a_damaged_shard_is_held_to_the_hash_of_its_download(model):
    spoil(model / SHARDS[1])
    for (problem,), _ in verdicts(model):
        assert problem.startswith(f"{SHARDS[1]}: its hash is")


def test_an_edited_config_is_named_and_served_as_edited(model):
    before = survey(str(model), None)
    with editing(model / CONFIG) as config:
        config["max_position_embeddings"] = 256
    assert (
        verdicts(model)
        == [([], [f"{CONFIG}: differs from what was downloaded, and is served as edited."])] * 2
    )
    assert survey(str(model), before)["files"][CONFIG] != before["files"][CONFIG]


def test_a_small_file_that_differs_without_an_edit_is_damaged(tmp_path):
    model = as_downloaded(write_plain(tmp_path))
    written = (model / CONFIG).stat().st_mtime - 1
    (model / CONFIG).write_text((model / CONFIG).read_text().replace("128", "129"))
    os.utime(model / CONFIG, (written, written))
    for problems, _ in verdicts(model):
        assert_listed(problems, CONFIG, "download it again")


def test_the_name_in_the_caches_shared_store_is_not_taken_for_a_sha256(tmp_path):
    model = as_cached(write_plain(tmp_path / "model"))
    blob, shared = (model / SHARDS[0]).resolve(), tmp_path / "blobs/ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    blob.symlink_to(blob.rename(shared))
    assert [problems for problems, _ in verdicts(model)] == [[], []]
    spoil(shared)
    assert all(problems for problems, _ in verdicts(model))


@pytest.mark.parametrize("name", [f"{SHARDS[0]}.aria2", "tokenizer.json.part", "merges.txt.incomplete"])
def test_an_unfinished_download_of_the_models_own_file_is_a_problem(model, name):
    earlier = survey(str(model), None)
    (model / name).touch()
    assert_listed(check(model).problems, name, "did not finish")
    assert_listed(survey(str(model), earlier)["problems"], name, "did not finish")


def test_other_unfinished_downloads_are_named(model):
    earlier = survey(str(model), None)
    hidden = model / ("../../blobs" if model.parent.name == "snapshots" else ".cache/huggingface/download")
    (hidden / "abc.incomplete").touch()
    assert_listed(survey(str(model), earlier)["warnings"], "abc.incomplete", "unfinished")
    (model / "model.gguf.aria2").touch()
    assert check(model).ok
    assert_listed(check(model).warnings, "model.gguf.aria2", "unfinished")


def test_a_repositorys_folder_stands_for_its_snapshot(tmp_path):
    snapshot = as_cached(write_plain(tmp_path / "model"))
    repository = snapshot.parents[1]
    assert CliRunner().invoke(main, ["artifact", "check", str(repository)]).exit_code == 0

    other = shutil.copytree(snapshot, snapshot.with_name("0" * 40), symlinks=True)
    assert (snapshot_in(repository), snapshot_in(repository, other.name)) == (snapshot, other)
    (repository / "refs/v2").write_text(other.name)
    assert snapshot_in(repository, "v2") == other
    with pytest.raises(ArtifactError, match="has no snapshot 1111"):
        snapshot_in(repository, "1" * 40)
    (repository / "refs/main").unlink()
    with pytest.raises(ArtifactError, match=f"Name one of .*{other.name}, {snapshot.name}"):
        snapshot_in(repository)
