import pytest
import torch

from sparkfleet_runtime.experts import dense_weight
from sparkfleet_runtime.experts.samples import relative_error
from sparkfleet_runtime.experts.trellis import decode
from tests.experts.folders import FIELDS, golden

MATRICES = [name for k in "234" for name in (f"linear.k{k}.256x128", f"linear.k{k}.128x256", f"quant.k{k}")]


@pytest.mark.parametrize("name", MATRICES)
def test_decoding_matches_exllamav3_bit_for_bit(name):
    found, expected = decode(golden()[f"{name}.trellis"]), golden()[f"{name}.inner"]
    assert torch.equal(found.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize("name", MATRICES)
def test_dense_weight_matches_exllamav3(name):
    weight = dense_weight(*(golden()[f"{name}.{field}"] for field in FIELDS))
    assert weight.dtype == torch.float32
    assert relative_error(weight, golden()[f"{name}.weight"]) < 1e-3
