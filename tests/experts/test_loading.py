import errno
import mmap
import os
import shutil
import subprocess

import pytest
import torch

from sparkfleet_runtime.artifact import ArtifactError, open_artifact
from sparkfleet_runtime.experts import TPRankEXL3Experts, load_experts, loading
from sparkfleet_runtime.experts.samples import random_experts, random_inputs, relative_error
from tests.experts.devices import CUDA
from tests.experts.folders import BY_PROJECTION, LAYER, NAMES, random_ranks, whole_layer, write_layer

RANKS = random_ranks(BY_PROJECTION, hidden=512)


@pytest.fixture
def source(tmp_path):
    return open_artifact(write_layer(tmp_path, RANKS)).experts(LAYER, 1)[0]


@pytest.fixture(params=["direct", "cached"])
def either_way(request, monkeypatch):
    """Some file systems refuse direct reads."""
    real_open = os.open

    def refusing(path, flags, *rest, **options):
        if flags & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *rest, **options)

    if request.param == "cached":
        monkeypatch.setattr(os, "open", refusing)


def assert_same(found, expected):
    assert (found.k, found.offsets) == (expected.k, expected.offsets)
    assert torch.equal(found.trellis.cpu(), expected.trellis)
    assert torch.equal(found.scales.cpu(), expected.scales)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])
@pytest.mark.parametrize("batch_bytes", [1, 300_000, loading.BATCH_BYTES])
def test_loads_the_ranks_bytes_exactly(source, monkeypatch, device, batch_bytes):
    monkeypatch.setattr(loading, "BATCH_BYTES", batch_bytes)
    assert_same(load_experts(source, device), RANKS[1])


def test_an_unsliced_layer_is_cut_into_ranks_that_sum_to_it(tmp_path):
    whole = random_experts(256, 1024, BY_PROJECTION)
    write_layer(tmp_path, [whole])
    inputs = random_inputs(whole, 12, top_k=4)
    found = sum(TPRankEXL3Experts(tmp_path, LAYER, r, "cpu", None, torch.float32)(*inputs) for r in range(4))
    assert relative_error(found, whole_layer([whole], *inputs)) < 3e-6


def test_cuts_under_inference_mode_too(tmp_path):
    source = open_artifact(write_layer(tmp_path, [random_experts(256, 512, BY_PROJECTION)])).experts(
        LAYER, 1
    )[0]
    with torch.inference_mode():
        found = load_experts(source)
    assert_same(found, load_experts(source))


def test_reads_little_besides_this_rank_and_joins_neighbours(source, monkeypatch):
    counts, preadv = [], os.preadv

    def counted(*arguments):
        counts.append(count := preadv(*arguments))
        return count

    monkeypatch.setattr(os, "preadv", counted)
    load_experts(source)
    assert source.rank_bytes <= sum(counts) < 1.2 * source.rank_bytes + 2 * mmap.PAGESIZE * len(counts)
    assert len(counts) < len(list(source.spans())) / 2


def test_goes_on_after_short_reads(source, either_way, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: preadv(fd, [buffers[0][: mmap.PAGESIZE]], at))
    assert_same(load_experts(source), RANKS[1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda file: os.truncate(file, 50_000), "ends before byte"), (os.remove, "cannot be read")],
)
def test_names_a_shard_that_changes_under_it(source, either_way, damage, message):
    damage(source[1].gate.trellis.file)
    with pytest.raises(ArtifactError, match=f"part-1.safetensors: {message}"):
        load_experts(source)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(("projection", "field", "entry"), [(0, "suh", -1), (1, "svh", 0), (2, "svh", 0)])
def test_refuses_scales_that_are_not_finite(tmp_path, device, value, projection, field, entry):
    ranks = random_ranks()
    getattr(ranks[1].projection(5, projection), field)[entry] = value
    artifact = open_artifact(write_layer(tmp_path, ranks))
    message = f"part-1.safetensors: {NAMES[projection]}.{field} of layer 3, expert 5 holds NaN or infinity"
    with pytest.raises(ArtifactError, match=message):
        load_experts(artifact.experts(LAYER, 1)[0], device)
    assert_same(load_experts(artifact.experts(LAYER, 0)[0], device), ranks[0])


@pytest.mark.parametrize("layout", ["hybrid", "unsliced"])
def test_loads_an_mtp_layer_of_exl3_experts(tmp_path, layout):
    # Imported late, so that the GPU tests run without the controller.
    from sparkfleet.synth import synthesize
    from tests.artifact.support import SMALL

    root, layer = synthesize(tmp_path, layout, mtp="exl3", **SMALL), SMALL["layers"]
    drafting, last = (load_experts(open_artifact(root).experts(n, 2)[0]) for n in (layer, layer - 1))
    assert not torch.equal(drafting.scales, last.scales)
    inputs = random_inputs(drafting, 5, top_k=3)
    found = TPRankEXL3Experts(root, layer, 2, "cpu", out_dtype=torch.float32)(*inputs)
    assert relative_error(found, whole_layer([drafting], *inputs)) < 3e-6


@pytest.mark.skipif(not shutil.which("fincore"), reason="needs fincore, from util-linux")
def test_leaves_nothing_in_the_page_cache(source, either_way):
    file = source[0].gate.trellis.file

    def cached():
        return int(subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output=RES", file]))

    with file.open("rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached():
        pytest.skip("this file system keeps files in memory")
    load_experts(source)
    assert cached() < source.rank_bytes / 20
