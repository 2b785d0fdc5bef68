"""Models without EXL3 experts, and damaged EXL3 artifacts that must not pass for one."""

import json
import os
import shutil

import pytest
import safetensors

from sparkfleet.synth import synthesize
from sparkfleet_runtime.artifact import check
from sparkfleet_runtime.artifact.integrity import NO_CHAT_TEMPLATE
from tests.artifact.plain import NAMES, SHARDS, TENSOR_BYTES, add_other_formats, write_plain, write_tensors
from tests.artifact.support import CONFIG, INDEX, SMALL, assert_listed, editing, read, rename_tensors


@pytest.mark.parametrize("sharded", [True, False])
def test_a_sound_model(tmp_path, sharded):
    add_other_formats(write_plain(tmp_path, sharded=sharded))
    report = check(tmp_path)
    assert (report.problems, report.warnings, report.exl3) == ([], [NO_CHAT_TEMPLATE], False)
    assert report.rank_bytes == len(NAMES) * TENSOR_BYTES // 4


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda root: (root / SHARDS[1]).unlink(), [SHARDS[1], "missing"]),
        (lambda root: os.truncate(root / SHARDS[0], 1000), [SHARDS[0], "truncated"]),
        (lambda root: write_tensors(root / SHARDS[0], NAMES[:1]), [SHARDS[0], NAMES[2]]),
        (lambda root: (root / SHARDS[0]).write_text("version https://git-lfs"), ["git lfs pull"]),
        (lambda root: [(root / name).unlink() for name in (INDEX, SHARDS[1])], ["only 1 of its 2 files"]),
        (lambda root: [(root / name).unlink() for name in (INDEX, *SHARDS)], ["no weights in safetensors"]),
        (lambda root: (root / INDEX).write_text('{"weight_map": {"a": "../b"}}'), ["leaves the folder"]),
        (lambda root: (root / INDEX).write_text('{"weight_map": {"a": 1}}'), [INDEX, "weight_map"]),
        (lambda root: (root / CONFIG).write_text("{"), [CONFIG, "not valid JSON"]),
        (lambda root: (root / CONFIG).write_text('{"a":' * 40 + "1" + "}" * 40), [CONFIG, "32 levels"]),
        (lambda root: (root / "tokenizer.json").unlink(), ["tokenizer.json", "missing"]),
    ],
)
def test_damage(tmp_path, spoil, words):
    spoil(write_plain(tmp_path))
    assert_listed(check(tmp_path).problems, *words)


@pytest.mark.parametrize(("dtype", "size"), [("C64", 32), ("F8_E4M3FNUZ", 4), ("F8_E5M2FNUZ", 4), ("F4", 2)])
def test_rare_dtypes_that_safetensors_reads(tmp_path, dtype, size):
    header = json.dumps({"weight": {"dtype": dtype, "shape": [4], "data_offsets": [0, size]}}).encode()
    data = len(header).to_bytes(8, "little") + header + bytes(size)
    assert safetensors.deserialize(data)[0][1]["dtype"] == dtype
    (write_plain(tmp_path, sharded=False) / "model.safetensors").write_bytes(data)
    assert check(tmp_path).problems == []


def test_two_files_with_the_same_tensor_and_no_index(tmp_path):
    (write_plain(tmp_path) / INDEX).unlink()
    assert check(tmp_path).ok
    write_tensors(tmp_path / "older.safetensors", NAMES[:1])
    assert_listed(check(tmp_path).problems, "older.safetensors", "is also in")


@pytest.mark.parametrize("method", ["fp8", "modelopt"])
def test_glm_in_a_format_of_vllms_own_is_plain(tmp_path, method):
    names = [f"model.language_model.layers.{layer}.mlp.experts.0.up_proj.weight" for layer in (3, 4, 5)]
    write_plain(tmp_path, names, model_type="glm5_next", quantization_config={"quant_method": method})
    report = check(tmp_path)
    assert (report.problems, report.exl3, report.mtp_experts) == ([], False, None)


def disguise(root):
    """Takes away all that says EXL3 in so many words."""
    for path in [*root.glob("*MANIFEST*"), *root.glob("tier_bitmap.json"), root / "quantization_config.json"]:
        path.unlink()
    with editing(root / CONFIG) as config:
        del config["quantization_config"]


def assert_refused_as_exl3(root):
    report = check(root)
    assert report.exl3 and report.problems


@pytest.mark.parametrize("mtp", [None, "bf16"])
@pytest.mark.parametrize("indexed", [True, False])
def test_an_artifact_that_has_lost_its_experts_and_every_word_of_them(tmp_path, mtp, indexed):
    root = synthesize(tmp_path, "unsliced", mtp=mtp, **SMALL)
    disguise(root)
    assert check(root).ok
    rename_tensors(root, lambda name: None if name.endswith(("trellis", "suh", "svh", "mcg")) else name)
    if not indexed:
        (root / INDEX).unlink()
    assert_refused_as_exl3(root)


def test_an_artifact_with_only_its_retained_shards(copy):
    root = copy("hybrid")
    disguise(root)
    shutil.rmtree(root / "layers")
    (root / INDEX).unlink()
    assert_refused_as_exl3(root)


def test_packed_tensors_under_another_models_config(copy, tmp_path):
    root = copy("unsliced")
    disguise(root)
    shutil.copy(write_plain(tmp_path / "other") / CONFIG, root)
    assert_refused_as_exl3(root)
    # Only the shards' headers are left to tell.
    with editing(root / INDEX) as index:
        index["weight_map"] = {name: file for name, file in index["weight_map"].items() if "weight" in name}
    assert not any("trellis" in name for name in read(root / INDEX)["weight_map"])
    assert_refused_as_exl3(root)


@pytest.mark.parametrize("method", ["exl3", "EXL3", "exl3_selective_tp4"])
def test_another_model_in_exl3(tmp_path, method):
    write_plain(tmp_path, quantization_config={"quant_method": method})
    assert_listed(check(tmp_path).problems, "'llama' in EXL3")
