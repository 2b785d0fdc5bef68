"""These need a GPU and official vLLM: pytest --confcutdir tests/gpu tests/gpu."""

from importlib.util import find_spec

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def gpu_and_vllm():
    if not (torch.cuda.is_available() and find_spec("vllm")):
        pytest.skip("needs a CUDA device and vLLM")
