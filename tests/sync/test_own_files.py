"""What a sync takes from a folder, and what it leaves out."""

import shutil

import pytest

from sparkfleet.synth import LAYOUTS, synthesize
from sparkfleet_runtime.node.artifacts.survey import survey
from tests.artifact.plain import SHARDS, add_other_formats, write_plain
from tests.artifact.support import SMALL, as_downloaded
from tests.sync.support import hashes

SECRETS = ["token.txt", "hf_token", "credentials.json", "download.py", "notes.md", "env.sh", "logs/run.txt"]


@pytest.fixture(params=["plain", "hybrid"])
def folder(request, tmp_path):
    if request.param == "plain":
        return write_plain(tmp_path / "model")
    return synthesize(tmp_path / "model", **SMALL)


@pytest.fixture
def private(tmp_path):
    (tmp_path / "private").mkdir(0o700)
    for name in ("key", "config.json", "chat.jinja"):
        (tmp_path / "private" / name).write_text('{"secret": 1}')
    return tmp_path / "private"


def taken(folder, include=()):
    found = survey(str(folder), None, include)
    assert found["problems"] == []
    return {path: digest for path, (_, digest) in found["files"].items()}, found["left_out"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_clean_folder_is_taken_whole_and_so_keeps_its_id(tmp_path, layout):
    root = synthesize(tmp_path, layout, mtp="exl3", **SMALL)
    for name in ("README.md", "LICENSE", "processor_config.json", "glm53_exl3_tp4.py", "RELEASE_STATUS.json"):
        (root / name).write_text("{}")
    assert taken(root) == (hashes(root), [])


def test_what_people_keep_beside_a_model_is_left_out_and_named(folder, private):
    clean = hashes(folder)
    (folder / "logs").mkdir()
    for name in SECRETS:
        (folder / name).write_text("secret")
    (folder / "elsewhere").symlink_to(private)
    (folder / "LICENSE").symlink_to(private / "key")
    (folder / "loop").symlink_to(".")
    (folder / "stale").symlink_to("gone")
    others = [*SECRETS[:-1], "logs/", "elsewhere/", "LICENSE", "loop/", "stale"]
    assert taken(folder) == (clean, sorted(others))


def test_weights_that_no_index_names_are_left_out_even_if_they_were_downloaded(folder):
    clean = hashes(folder)
    add_other_formats(folder)
    (folder / "onnx/config.json").unlink()
    (folder / "model-Q4_K_M.gguf").write_text("GGUF")
    files, left_out = taken(as_downloaded(folder))
    assert files == clean
    assert {"original/", "consolidated.safetensors", "model-Q4_K_M.gguf"} <= set(left_out)


def test_a_file_of_an_unknown_name_is_taken_if_it_was_downloaded_or_is_asked_for(folder):
    (folder / "published.json").write_text("{}")
    as_downloaded(folder)
    (folder / "table.npy").write_text("mine")
    assert taken(folder)[1] == ["table.npy"]
    assert taken(folder, ["*.npy"]) == (hashes(folder), [])


def test_a_models_code_is_what_its_configs_name_and_what_that_imports(tmp_path):
    folder = write_plain(tmp_path, auto_map={"AutoModelForCausalLM": "net.Model"})
    (folder / "net.py").write_text("import torch\r\nfrom .blocks import Block\r\n", encoding="utf-8-sig")
    (folder / "blocks.py").write_text("def f():\n    from . import ops\n")
    for name in ("ops.py", "download.py"):
        (folder / name).touch()
    assert taken(folder)[1] == ["download.py"]


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json"])
def test_a_link_from_a_models_name_to_another_file_is_refused(folder, private, name):
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(private / "key")
    (problem,) = survey(str(folder), None)["problems"]
    assert problem.startswith(f"{name}: a link to {private / 'key'}")


def test_a_link_that_is_named_as_a_shard_must_lead_to_one(tmp_path, private):
    folder = synthesize(tmp_path / "model", **SMALL)
    (folder / "layers/layer-99-part-0.safetensors").symlink_to(private / "key")
    assert "not a safetensors file" in survey(str(folder), None)["problems"][0]


@pytest.mark.parametrize("layout", ["hybrid", "snapshot"])
def test_a_folder_of_links_to_another_copy_is_that_model(tmp_path, layout):
    root, farm = synthesize(tmp_path / "model", layout, **SMALL), tmp_path / "farm"
    farm.mkdir()
    for path in root.iterdir():
        (farm / path.name).symlink_to(path)
    assert taken(farm) == (hashes(root), [])


def test_a_linked_folder_gives_only_the_weights_that_the_index_names(tmp_path, private):
    folder = write_plain(tmp_path / "model")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(SHARDS[0], f"disk/{SHARDS[0]}"))
    shutil.move(folder / SHARDS[0], private)
    (folder / "disk").symlink_to(private)
    files, left_out = taken(folder)
    assert f"disk/{SHARDS[0]}" in files
    assert left_out == ["disk/chat.jinja", "disk/config.json", "disk/key"]
