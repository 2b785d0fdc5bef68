"""The bundled patches for GLM-5.3-Flash, in official vLLM on a GPU."""

import os
import statistics
from importlib.util import module_from_spec, spec_from_file_location

import pytest
import torch

from tests.gpu import launches, patched, wide_margins
from tests.gpu.cluster import SHARING_THE_GPU, Cluster
from tests.gpu.questions import ALLOWED_MOVE, TOKENS, answers_of, moves, successors

pytestmark = pytest.mark.gpu

POOL, POOLS = 4, 512
# The indexer selects from 2,048 tokens on. At 40,000, the cap of 64 MiB splits a chunk's logits.
BATCHES = [[2500], [2049, 3001, 5003], [40_000]]
LIMITS = [*SHARING_THE_GPU, "--kv-cache-memory-bytes", "2G", "--max-model-len", "65536"]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return patched.write(tmp_path_factory.mktemp("patched"))


def expand(root, pool_ids, lengths):
    spec = spec_from_file_location("kpool", root / "vllm/models/glm5next/nvidia/ops/kpool_compress.py")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.expand_pools_and_append_tail(pool_ids.cuda(), lengths.cuda(), POOL).cpu()


def selections(lengths):
    """What a sound top-k gives: distinct complete pools, and -1 where there are too few."""
    generator = torch.Generator().manual_seed(0)
    pool_ids = torch.full((len(lengths), POOLS), -1, dtype=torch.int32)
    for row, length in enumerate(lengths.tolist()):
        chosen = torch.randperm(length // POOL, generator=generator)[:POOLS]
        pool_ids[row, : len(chosen)] = chosen
    return pool_ids


def test_the_kernel_expands_sound_pool_ids_as_before(tree):
    lengths = torch.tensor([1, 4, 7, 2047, 2048, 2051, 2052, 9001, 262_144], dtype=torch.int32)
    pool_ids = selections(lengths)
    assert torch.equal(expand(tree, pool_ids, lengths), expand(patched.installed(), pool_ids, lengths))


def test_the_kernel_drops_pool_ids_beyond_the_request(tree):
    lengths = torch.tensor([2051, 9001, 9001, 262_144], dtype=torch.int32)
    spoilt, dropped = selections(lengths), selections(lengths)
    # The first incomplete pool, one far beyond, and one whose token indices overflow.
    for row, pool in enumerate([2051 // POOL, 9001 // POOL + 1, 1 << 20, (1 << 30) + 5]):
        spoilt[row, 7] = pool
        dropped[row, 7] = -1
    expected = expand(patched.installed(), dropped, lengths)
    assert torch.equal(expand(tree, spoilt, lengths), expected)
    assert (expand(patched.installed(), spoilt, lengths) != expected).any(dim=1).all()


def test_long_prompts_are_answered_as_without_the_patches_and_the_cap_on_logits(tmp_path, tree, monkeypatch):
    model = wide_margins.write(tmp_path / "model", real_heads=True)
    arguments = [*launches.arguments(), *LIMITS]

    def start(name, **variables):
        with monkeypatch.context() as scope:
            for variable, value in variables.items():
                scope.setenv(variable, value)
            return Cluster(tmp_path / name, model, arguments, tensor=2)

    paths = os.pathsep.join([str(tree), *filter(None, [os.environ.get("PYTHONPATH")])])
    with (
        start("stock", VLLM_SPARSE_INDEXER_MAX_LOGITS_MB="512") as stock,
        start("patched", PYTHONPATH=paths) as ours,
    ):
        stock.wait_until_serving()
        ours.wait_until_serving()
        before, after = answers_of(stock, BATCHES), answers_of(ours, BATCHES)

    for last_token, choice in before + after:
        assert choice["token_ids"] == successors(last_token, TOKENS)
    for old, new in zip(before, after, strict=True):
        moved = moves([new], [old])
        print(f"{len(moved)} logprobs moved by {statistics.mean(moved):.4f}, at most by {max(moved):.4f}")
        assert len(moved) > 3 * TOKENS
        assert statistics.mean(moved) < ALLOWED_MOVE
    # Python compiles what it imports, so this shows that the ranks ran the patched indexer.
    compiled = (tree / "vllm/models/glm5next/nvidia/__pycache__").glob("sparse_indexer.*.pyc")
    assert any(not path.is_symlink() for path in compiled)
