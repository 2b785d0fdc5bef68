import json
import shutil

import pytest

from sparkfleet.site.host_settings import read_settings
from sparkfleet.synth import synthesize
from sparkfleet_runtime.node.artifacts import survey as module
from sparkfleet_runtime.node.artifacts.manifest import identify
from sparkfleet_runtime.node.artifacts.survey import survey
from tests.artifact.support import SMALL, editing
from tests.sync.support import INCLUDE, edit_in_secret, flip_last_byte, hashes


@pytest.fixture
def hashed(monkeypatch):
    paths, real = [], module.sha256
    monkeypatch.setattr(module, "sha256", lambda path: paths.append(path.name) or real(path))
    return paths


def stored(model):
    return json.loads(json.dumps(survey(str(model), None, INCLUDE)))


def test_the_manifest_has_every_visible_file_and_its_id_ignores_the_place(model, pristine):
    (model / ".git").mkdir()
    (model / ".git/HEAD").write_text("ref")
    files = stored(model)["files"]
    assert {path: digest for path, (_, digest) in files.items()} == hashes(pristine)
    assert identify(files) == identify(stored(pristine)["files"])


def test_an_unchanged_folder_is_neither_parsed_nor_hashed(model, monkeypatch, hashed):
    earlier = stored(model)
    hashed.clear()
    monkeypatch.setattr(module, "check", lambda root: pytest.fail("parsed again"))
    assert survey(str(model), earlier, INCLUDE) == earlier
    assert hashed == []


def test_an_edit_that_keeps_size_and_mtime_is_hashed_alone(model, hashed):
    earlier, path = stored(model), model / "more weights/part 2.safetensors"
    model.with_name("linked").hardlink_to(path)
    earlier = survey(str(model), earlier, INCLUDE)
    edit_in_secret(path)
    hashed.clear()
    assert identify(survey(str(model), earlier, INCLUDE)["files"]) != identify(earlier["files"])
    assert hashed == [path.name]


def test_a_shard_that_changes_is_held_to_the_publishers_hash(model):
    earlier, shard = stored(model), next(model.glob("layers/*.safetensors"))
    flip_last_byte(shard)
    (problem,) = survey(str(model), earlier)["problems"]
    assert problem.startswith(f"layers/{shard.name}: its sha256 is")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: next(model.glob("layers/*.safetensors")).write_bytes(b""), "truncated"),
        (lambda model: (model / "merges.txt").symlink_to("gone"), "a link to gone, which is missing"),
        (lambda model: model.joinpath(*"abcdefghijklmnopq").mkdir(parents=True), "over 16 folders deep"),
        (lambda model: model.rename(model.with_name("moved")), "no such folder"),
    ],
)
def test_a_bad_folder_is_a_problem(model, spoil, message):
    spoil(model)
    assert message in survey(str(model), None)["problems"][0]


def test_an_edited_copy_is_not_taken_for_the_model_that_its_manifest_describes(tmp_path):
    copy = shutil.copytree(synthesize(tmp_path / "q4", "q4", **SMALL), tmp_path / "copy")
    with editing(copy / "config.json") as config:
        config["text_config"]["num_experts_per_tok"] = 1
    found = stored(copy)
    assert found["problems"] == []
    assert (
        found["files"]["config.json"][1]
        == hashes(copy)["config.json"]
        != hashes(tmp_path / "q4")["config.json"]
    )


def test_after_a_repair_only_the_repaired_file_is_hashed(model, hashed):
    shard = next(model.glob("layers/*.safetensors"))
    flip_last_byte(shard)
    refused = stored(model)
    assert refused["problems"] == survey(str(model), refused, INCLUDE)["problems"] != []
    flip_last_byte(shard)
    hashed.clear()
    assert (survey(str(model), refused, INCLUDE)["problems"], hashed) == ([], [shard.name])


def test_an_old_survey_keeps_only_the_hashes_that_were_read(model, hashed):
    fresh = stored(model)
    old = {key: fresh[key] for key in ("version", "files", "stamps", "problems", "warnings")}
    hashed.clear()
    assert json.loads(json.dumps(survey(str(model), old, INCLUDE))) == fresh
    assert "config.json" not in hashed
    assert next(model.glob("layers/*.safetensors")).name in hashed


def test_too_many_files_are_refused(model, monkeypatch):
    monkeypatch.setattr("sparkfleet_runtime.artifact.walk.MOST_FILES", 5)
    assert "holds over 5 files" in survey(str(model), None)["problems"][0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "hf://org/name", "model_revision": "../main"}, "a branch, a tag, or a commit"),
        ({"model": "hf://name"}, "expected hf://ORG/NAME"),
        ({"model": "https://example.org/org/name"}, "HOST:/path or hf://ORG/NAME"),
        ({"model_copies": ["models"]}, "starts with / or ~/"),
    ],
)
def test_a_bad_source_is_refused_with_the_settings(settings, message):
    _, (mistake,) = read_settings({f"sparkfleet_{name}": value for name, value in settings.items()})
    assert message in mistake
