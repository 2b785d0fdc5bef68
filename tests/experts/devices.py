"""Marks for what needs a GPU."""

from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch

from sparkfleet_runtime.experts.backends import BACKENDS
from sparkfleet_runtime.experts.fused import library

CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
FUSED = pytest.mark.skipif(
    not library.path().exists(), reason="needs python -m sparkfleet_runtime.experts.fused.build"
)
_EXLLAMAV3 = pytest.mark.skipif(find_spec("exllamav3") is None, reason="needs exllamav3")
_NEEDS = {"fused": [FUSED], "exllamav3": [_EXLLAMAV3], "linear": [_EXLLAMAV3]}


def on_cuda(name, *values):
    """A parameter set that starts with a backend's name."""
    return pytest.param(name, *values, marks=[*CUDA, *_NEEDS.get(name, [])])


def bound(name):
    """On a backend's error, in relative L2 from float64."""
    return {"reference": 3e-6, "fused": 2e-3}.get(name, 3e-3)


@contextmanager
def own_stream(device):
    """It is held up at first, so that work which several threads queue meanwhile runs at the same time."""
    if device == "cpu":
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.default_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        yield
    stream.synchronize()


KERNELS = [name for name in BACKENDS if name != "reference"]
EVERYWHERE = [("reference", "cpu"), *(on_cuda(name, "cuda") for name in BACKENDS)]
