"""Ways to damage a synthetic artifact, and one of the real size in sparse files."""

import hashlib
import json
import os
import time
from contextlib import contextmanager
from unittest import mock

import pytest

from sparkfleet.synth import synthesize, tree
from sparkfleet.synth.shards import Tensor, encode_header, write_shard
from sparkfleet_runtime.artifact import ArtifactError, check, open_artifact
from sparkfleet_runtime.artifact.shard import read_header

BITMAP, CONFIG, INDEX = "tier_bitmap.json", "config.json", "model.safetensors.index.json"
MANIFEST = "EXL3_MANIFEST.json"
RETAINED = "retained/retained-00001-of-00004.safetensors"
COMMIT = "c0ffee" * 6 + "abcd"
TIERS = {2: 4, 3: 3, 4: 2}  # what the hybrid layouts make of nine experts
SMALL = {"experts": 9, "hidden": 128, "layers": 5}

# The published releases' other weights, as (tensors, bytes): the text model, the MTP layer and vision.
_REAL_RETAINED = {
    "model.language_model.layers.0": (1246, 17_842_600_184),
    "model.language_model.layers.45": (889, 14_865_185_408),
    "model.visual": (347, 1_127_254_016),
}


def part(number, suffix="safetensors", layer=3):
    return f"layers/layer-{layer:02}-part-{number}.{suffix}"


def tensor_name(expert, tail, layer=3):
    return f"model.language_model.layers.{layer}.mlp.experts.{expert}.{tail}"


def read(path):
    return json.loads(path.read_text())


@contextmanager
def editing(path):
    contents = read(path)
    yield contents
    path.write_text(json.dumps(contents))


@contextmanager
def editing_tensors(root, file):
    """Yields name -> (dtype, shape). The shard is written again, sound in itself and full of zeros."""
    kinds = {name: (stored.dtype, stored.shape) for name, stored in read_header(root, file).items()}
    yield kinds
    tensors = [Tensor(name, *kind, bytes) for name, kind in kinds.items()]
    write_shard(root / file, [t._replace(data=lambda t=t: bytes(t.length)) for t in tensors])


def rename_tensors(root, rename):
    """In every shard and the index. `rename` returns None to drop a tensor."""
    (root / MANIFEST).unlink(missing_ok=True)
    with editing(root / INDEX) as index:
        for file in set(index["weight_map"].values()):
            with editing_tensors(root, file) as kinds:
                renamed = {rename(name): kind for name, kind in kinds.items() if rename(name)}
                kinds.clear()
                kinds.update(renamed)
        index["weight_map"] = {rename(n): file for n, file in index["weight_map"].items() if rename(n)}


def as_downloaded(folder):
    """Adds the notes that `hf download --local-dir` leaves."""
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        note = folder / ".cache/huggingface/download" / f"{path.relative_to(folder)}.metadata"
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{COMMIT}\n{_etag(path)}\n{path.stat().st_mtime}\n")
    time.sleep(0.02)  # so that an edit is later, by a coarse clock too
    return folder


def as_cached(folder):
    """Moves a flat folder into a Hugging Face cache beside it, and returns the snapshot."""
    repository = folder.with_name("models--org--name")
    for name in ("blobs", "refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    snapshot = folder.rename(repository / "snapshots" / COMMIT)
    for path in list(snapshot.iterdir()):
        blob = path.replace(repository / "blobs" / _etag(path))
        path.symlink_to(os.path.relpath(blob, snapshot))
    return snapshot


def _etag(path):
    data = path.read_bytes()
    if path.suffix == ".safetensors":
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def assert_refused(root, *words, rank=0):
    """The loader stops with all of `words`, and the check lists the very same message."""
    with pytest.raises(ArtifactError) as refusal:
        open_artifact(root).experts(3, rank)
    message = str(refusal.value)
    assert all(word in message for word in words), message
    assert message in check(root).problems


def assert_only_warned(root, *words):
    """The check passes with a warning that has all of `words`, and the experts load."""
    report = check(root)
    assert report.problems == []
    assert_listed(report.warnings, *words)
    assert not any("Download" in warning for warning in report.warnings)
    assert open_artifact(root).experts(3, 0)


def assert_record_fault(root, *words):
    """Only a folder with no index needs its bitmap and sidecars."""
    (assert_only_warned if (root / INDEX).exists() else assert_refused)(root, *words)


def assert_listed(problems, *words):
    assert any(all(word in problem for word in words) for problem in problems), problems


def real_size(root, layout, layers=45):
    with mock.patch.multiple(tree, write_shard=_write_sparse_shard, retained_tensors=_real_retained):
        return synthesize(root, layout, hidden=4096, width=2048, layers=layers)


def _real_retained(model):
    for prefix, (count, size) in _REAL_RETAINED.items():
        items, rest = divmod(size // 2, count)
        for number in range(count):
            yield Tensor(f"{prefix}.filler.{number}.weight", "BF16", (items + (number < rest),), bytes)


def _write_sparse_shard(path, tensors):
    with path.open("wb") as file:
        header = file.write(encode_header(tensors))
        file.truncate(header + sum(tensor.length for tensor in tensors))
    return "0" * 64
