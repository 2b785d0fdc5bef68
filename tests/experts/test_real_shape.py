"""The CUDA backends at GLM-5.3-Flash's shape: 288 experts, hidden 4096, 2,048 wide over all ranks."""

import gc

import pytest
import torch

from sparkfleet_runtime.artifact.ranks import TENSOR_SIZES
from sparkfleet_runtime.experts import TPRankEXL3Experts
from sparkfleet_runtime.experts.backends import BACKENDS
from sparkfleet_runtime.experts.backends.reference import Reference
from sparkfleet_runtime.experts.check import check, replayed
from sparkfleet_runtime.experts.samples import random_experts, random_inputs, relative_error
from tests.experts.devices import CUDA, KERNELS, bound, on_cuda
from tests.experts.folders import BY_PROJECTION, LAYER, REAL_K, random_ranks, whole_layer, write_layer

pytestmark = [*CUDA, pytest.mark.slow]
each_kernel = pytest.mark.parametrize("name", [on_cuda(name) for name in KERNELS])
each_capturable = pytest.mark.parametrize("name", [on_cuda(n) for n in KERNELS if BACKENDS[n].capturable])


@pytest.fixture(scope="module")
def ranks():
    return random_ranks(REAL_K, 4096, 512, "cuda")


@pytest.fixture(scope="module")
def folder(ranks, tmp_path_factory):
    return write_layer(tmp_path_factory.mktemp("real"), ranks)


@pytest.fixture
def assert_close(name, record_property):
    def compare(found, expected):
        record_property("error", error := relative_error(found, expected))
        assert error < bound(name)
        # One dropped row among thousands hides in the overall error.
        assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-2

    return compare


def exact(packed, *inputs):
    return Reference(packed, 10.0, torch.float64)(*inputs, torch.float64)


@each_kernel
@pytest.mark.parametrize(
    ("tokens", "skew"),
    [(1, 0), (4, 0), (32, 0), (33, 1), (64, 100), (65, 0), (129, 100), (512, 1), (4096, 0), (4096, 100)],
)
def test_agrees_with_the_reference(ranks, name, tokens, skew, assert_close):
    inputs = random_inputs(ranks[0], tokens, skew=skew)
    assert_close(BACKENDS[name](ranks[0], 10.0)(*inputs, torch.float16), exact(ranks[0], *inputs))


@each_kernel
@pytest.mark.parametrize("top_k", [1, 8])
def test_all_tokens_on_one_expert(ranks, name, top_k, assert_close):
    states, ids, weights = random_inputs(ranks[0], 4096, top_k)
    inputs = (states, ids.fill_(17), weights)
    assert_close(BACKENDS[name](ranks[0], 10.0)(*inputs, torch.float16), exact(ranks[0], *inputs))


@each_kernel
@pytest.mark.parametrize("tokens", [3, 200])
def test_k_by_projection(name, tokens, assert_close):
    packed = random_experts(4096, 512, BY_PROJECTION * 2, "cuda")
    inputs = random_inputs(packed, tokens)
    assert_close(BACKENDS[name](packed, 10.0)(*inputs, torch.float16), exact(packed, *inputs))


@each_capturable
@pytest.mark.parametrize("tokens", [1, 48, 600])
def test_a_graph_replays_with_new_routing(ranks, name, tokens, assert_close):
    """Capture fails on any wait for the device, so this also shows that there is none."""
    states, ids, weights = random_inputs(ranks[0], tokens, skew=2)
    inputs = (states.bfloat16(), ids.int(), weights)
    assert_close(replayed(BACKENDS[name](ranks[0], 10.0), *inputs), exact(ranks[0], *inputs))


@pytest.fixture(scope="module", params=["sliced", "unsliced"])
def stored(request, ranks, folder, tmp_path_factory):
    """A folder, and calls with the whole layer's output. Each number of tokens takes other kernels."""
    if request.param == "unsliced":
        ranks = [random_experts(4096, 2048, REAL_K, "cuda")]
        folder = write_layer(tmp_path_factory.mktemp("unsliced"), ranks)
    calls = [random_inputs(ranks[0], tokens, skew=2) for tokens in (2, 100, 1000, 4096)]
    return folder, [(inputs, whole_layer(ranks, *inputs)) for inputs in calls]


@each_kernel
@pytest.mark.parametrize("size", TENSOR_SIZES)
def test_the_ranks_of_a_folder_sum_to_the_whole_layer(stored, size, name, assert_close):
    folder, cases = stored
    layers = [TPRankEXL3Experts(folder, LAYER, r, "cuda", backend=name, tp_size=size) for r in range(size)]
    for inputs, expected in cases:
        assert_close(sum(layer(*inputs).float() for layer in layers), expected)


@each_capturable
def test_a_further_layer_takes_only_its_weights_and_unload_frees_all(ranks, folder, name):
    def allocated():
        gc.collect()
        return torch.cuda.memory_allocated()

    before = allocated()
    first = TPRankEXL3Experts(folder, LAYER, 0, "cuda", backend=name)
    with_first = allocated()
    second = TPRankEXL3Experts(folder, LAYER, 1, "cuda", backend=name)
    assert with_first - before < ranks[0].nbytes + (256 << 20)
    assert allocated() - with_first < ranks[1].nbytes + (8 << 20)
    first.unload()
    second.unload()
    assert allocated() == before


@pytest.mark.parametrize("best", [on_cuda(KERNELS[0])])
def test_auto_takes_the_best_backend(folder, best):
    assert TPRankEXL3Experts(folder, LAYER, 0, "cuda").backend == best
    verdict = check("auto", torch.device("cuda"))
    assert (verdict.backend, verdict.ok) == (best, True), verdict.reason
