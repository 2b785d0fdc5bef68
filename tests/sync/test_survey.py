import json
import os

import pytest

from sparkfleet.site.host_settings import read_settings
from sparkfleet_runtime.node.transfer import survey as module
from sparkfleet_runtime.node.transfer.manifest import identify
from sparkfleet_runtime.node.transfer.survey import survey
from tests.artifact.plain import add_other_formats, write_plain
from tests.sync.support import flip_last_byte, hashes


@pytest.fixture
def hashed(monkeypatch):
    paths, real = [], module.sha256
    monkeypatch.setattr(module, "sha256", lambda path: paths.append(path.name) or real(path))
    return paths


def stored(model):
    return json.loads(json.dumps(survey(str(model), None)))


def test_the_manifest_has_every_visible_file_and_its_id_ignores_the_place(model, pristine):
    (model / ".git").mkdir()
    (model / ".git/HEAD").write_text("ref")
    files = survey(str(model), None)["files"]
    assert {path: digest for path, (_, digest) in files.items()} == hashes(pristine)
    assert identify(files) == identify(stored(pristine)["files"])


def test_an_unchanged_folder_is_neither_parsed_nor_hashed(model, monkeypatch, hashed):
    earlier = stored(model)
    hashed.clear()
    monkeypatch.setattr(module, "check", lambda root: pytest.fail("parsed again"))
    assert survey(str(model), earlier) == earlier
    assert hashed == []


def test_an_edit_that_keeps_size_and_mtime_is_hashed_alone(model, hashed):
    earlier, path = stored(model), model / "more weights/part 2.safetensors"
    before = path.stat()
    flip_last_byte(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    hashed.clear()
    assert identify(survey(str(model), earlier)["files"]) != identify(earlier["files"])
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
        (lambda model: (model / "README.md.link").symlink_to("gone"), "a link to gone, which is missing"),
        (lambda model: (model / "loop").symlink_to("."), "over 16 folders deep"),
        (lambda model: model.rename(model.with_name("moved")), "no such folder"),
    ],
)
def test_a_bad_folder_is_a_problem(model, spoil, message):
    spoil(model)
    assert message in survey(str(model), None)["problems"][0]


def test_only_a_plain_model_goes_without_other_formats(model, tmp_path):
    plain = write_plain(tmp_path / "plain")
    (plain / "modeling_own.py").write_text("import torch")
    needed = hashes(plain).keys()
    for folder in (plain, model):
        add_other_formats(folder)
    assert stored(plain)["files"].keys() == needed
    assert stored(model)["files"].keys() == hashes(model).keys()


def without_a_summary(found):
    """As it was stored while only EXL3 artifacts could be served."""
    return {key: found[key] for key in ("version", "files", "stamps", "rank_bytes", "problems", "warnings")}


def test_an_old_survey_keeps_its_hashes(model, hashed):
    fresh = stored(model)
    hashed.clear()
    assert survey(str(model), without_a_summary(fresh)) == fresh
    assert hashed == []


def test_too_many_files_are_refused(model, monkeypatch):
    monkeypatch.setattr(module, "MOST_FILES", 5)
    assert "holds over 5 files" in survey(str(model), None)["problems"][0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "hf://org/name"}, "sparkfleet_model_revision: an hf:// model needs one"),
        ({"model": "hf://org/name", "model_revision": "main"}, "40 hex digits"),
        ({"model": "hf://name"}, "expected hf://ORG/NAME"),
        ({"model": "https://example.org/org/name"}, "HOST:/path or hf://ORG/NAME"),
        ({"model_copies": ["models"]}, "starts with / or ~/"),
    ],
)
def test_a_bad_source_is_refused_with_the_settings(settings, message):
    _, (mistake,) = read_settings({f"sparkfleet_{name}": value for name, value in settings.items()})
    assert message in mistake
