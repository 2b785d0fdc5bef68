"""The problems that `check` lists, and the sizes that it gives."""

import hashlib
import os
import shutil

import pytest

from sparkfleet_runtime.artifact import ArtifactError, check, open_artifact, publisher_hashes
from tests.artifact.support import (
    BITMAP,
    CONFIG,
    INDEX,
    MANIFEST,
    RETAINED,
    assert_listed,
    assert_only_warned,
    assert_refused,
    editing,
    editing_tensors,
    part,
    real_size,
    tensor_name,
)

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
DAMAGE = {
    "truncated,": lambda path: os.truncate(path, path.stat().st_size - 1),
    "inside its header": lambda path: os.truncate(path, 100),
    "truncated at 0 bytes": lambda path: os.truncate(path, 0),
    "its tensors end at": lambda path: os.truncate(path, path.stat().st_size + 1),
    "Git LFS pointer": lambda path: path.write_text(POINTER),
    "not a safetensors file": lambda path: path.write_text("<html>404 Not Found</html>"),
    "the file is missing": lambda path: path.unlink(),
    "a link to nowhere": lambda path: (path.unlink(), path.symlink_to("nowhere")),
    "not a regular file": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_expert_shard(hybrid, words):
    DAMAGE[words](hybrid / part(1))
    assert_refused(hybrid, part(1), words, "layer 3 expert")


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_retained_shard(hybrid, words):
    DAMAGE[words](hybrid / RETAINED)
    assert_listed(check(hybrid).problems, RETAINED, words)
    with pytest.raises(ArtifactError, match=words):
        open_artifact(hybrid).retained_shards()


def test_every_problem_is_listed_once(hybrid):
    damaged = {
        part(0): "truncated,",
        part(1): "Git LFS pointer",
        part(2, layer=4): "the file is missing",
        RETAINED: "a link to nowhere",
        "tokenizer.json": "Git LFS pointer",
    }
    for name, words in damaged.items():
        DAMAGE[words](hybrid / name)
    with editing(hybrid / BITMAP) as bitmap:
        bitmap["state"] = "RUNNING"
    problems = check(hybrid).problems
    assert sorted(problem.partition(":")[0] for problem in problems) == sorted([*damaged, BITMAP])


@pytest.mark.parametrize("layout", ["hybrid", "unsliced"])
@pytest.mark.parametrize("name", [CONFIG, INDEX])
def test_an_unreadable_config_or_index_is_one_problem(copy, layout, name):
    root = copy(layout)
    (root / name).write_text(POINTER)
    (problem,) = check(root).problems
    assert problem.startswith(f"{name}: a Git LFS pointer")


@pytest.mark.parametrize("name", [CONFIG, "tokenizer.json"])
def test_a_missing_file_is_one_problem(hybrid, name):
    (hybrid / name).unlink()
    (problem,) = check(hybrid).problems
    assert problem.startswith(f"{name}: the file is missing")


def test_without_an_index_the_manifest_shows_a_retained_shard_to_be_missing(hybrid):
    (hybrid / INDEX).unlink()
    (hybrid / RETAINED).unlink()
    assert_listed(check(hybrid).problems, RETAINED, "missing")


def test_a_retained_tensor_that_its_shard_lacks(hybrid):
    with editing(hybrid / INDEX) as index:
        index["weight_map"]["model.extra.weight"] = RETAINED
    assert_listed(check(hybrid).problems, RETAINED, "missing 'model.extra.weight'")


def test_a_router_of_another_model(copy):
    root = copy("sidecars")
    with editing_tensors(root, "model.safetensors") as kinds:
        kinds["model.language_model.layers.4.mlp.gate.weight"] = ("BF16", (7, 128))
    assert_listed(check(root).problems, "layers.4.mlp.gate.weight", "[7, 128], expected [9, 128]")


def test_two_copies_of_a_weight_with_no_index_to_choose(copy):
    root = copy("sidecars")
    shutil.copy(root / "model.safetensors", root / "old.safetensors")
    assert_listed(check(root).problems, "old.safetensors", "is also in model.safetensors")


@pytest.mark.parametrize("absolute", [False, True])
def test_a_path_that_leaves_the_folder_though_a_sound_shard_is_there(hybrid, absolute):
    outside = shutil.copy(hybrid / part(0), hybrid.parent / "outside.safetensors")
    path = str(outside) if absolute else "layers/../../outside.safetensors"
    with editing(hybrid / INDEX) as index, editing(hybrid / MANIFEST) as manifest:
        index["weight_map"][tensor_name(0, "up_proj.rank0.suh")] = path
        manifest["files"][0]["path"] = path
    assert_refused(hybrid, INDEX, "leaves the folder")
    assert_listed(check(hybrid).warnings, f"{MANIFEST}: the path", "leaves the folder")
    assert not any("outside" in path for path in publisher_hashes(hybrid))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda manifest: manifest["files"][0].update(bytes=5), f"{MANIFEST} says 5."),
        (lambda manifest: manifest.update(state="RUNNING"), "state is 'RUNNING'"),
    ],
)
def test_a_manifest_that_faults_the_weights(hybrid, edit, words):
    with editing(hybrid / MANIFEST) as manifest:
        edit(manifest)
    assert_listed(check(hybrid).problems, words)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda manifest: manifest["files"][0].update(sha256="abc"), "not 64 hex digits"),
        (lambda manifest: manifest["files"].pop(0), f"does not list '{RETAINED}'"),
        (lambda manifest: manifest["files"].append(manifest["files"][0] | {"bytes": 5}), "listed twice"),
        (lambda manifest: manifest.update(indexed_tensor_count=583_090), "says 583,090"),
        (lambda manifest: manifest.update(schema_version="2"), "'2', expected an integer"),
        (lambda manifest: manifest.update(schema_version=3), "this sparkfleet reads 1 to 2"),
        (lambda manifest: manifest.update(files={"a": "b"}), "expected a list of objects"),
        (lambda manifest: manifest["files"].append(manifest["files"][0] | {"path": "gone.md"}), "gone.md"),
    ],
)
def test_a_manifest_that_is_itself_at_fault(hybrid, edit, words):
    with editing(hybrid / MANIFEST) as manifest:
        edit(manifest)
    assert_only_warned(hybrid, words)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("q4", part(3)),
        ("q4", RETAINED),
        ("3.0bpw", part(1)),
        ("tr3-2.0bpw", "layer-04-part-tail-1.safetensors"),
        ("sidecars", part(2)),
    ],
)
def test_only_the_deep_check_finds_a_flipped_bit(copy, layout, name):
    root = copy(layout)
    data = (root / name).read_bytes()
    assert publisher_hashes(root)[name] == (len(data), hashlib.sha256(data).hexdigest())
    (root / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert check(root).ok
    (problem,) = check(root, deep=True).problems
    assert problem.startswith(f"{name}: its sha256 is")


def test_the_deep_check_says_when_it_has_nothing_to_compare_with(sound):
    assert_listed(check(sound("unsliced"), deep=True).warnings, "Nothing was hashed")


def test_a_snapshot_copied_without_its_blobs(sound, tmp_path):
    root = shutil.copytree(sound("snapshot"), tmp_path / "copy", symlinks=True)
    assert_listed(check(root).problems, CONFIG, "cp -rL")


def test_the_folder_above_a_snapshot(sound):
    assert_listed(check(sound("snapshot").parents[1]).problems, "Name one of the folders in snapshots/")


@pytest.mark.parametrize(("layout", "k"), [("3.0bpw", 3), ("tr3-2.0bpw", 2)])
def test_memory_per_rank_at_the_real_size(tmp_path, layout, k):
    report = check(real_size(tmp_path, layout, layers=4))
    # An expert's slice: three trellises of 4096 x 512 weights, and their scales. MTP and vision are left out.
    expert = 3 * (4096 * 512 * k // 8 + 2 * (4096 + 512))
    assert report.problems == []
    assert report.rank_bytes == 288 * expert + 17_842_600_184 // 4
    assert report.size == pytest.approx(4 * 288 * expert + 33_835_039_608, rel=1e-3)
