"""Marks for what needs a GPU."""

from importlib.util import find_spec

import pytest
import torch

from sparkfleet_runtime.experts.backends import BACKENDS

CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
_EXLLAMAV3 = pytest.mark.skipif(find_spec("exllamav3") is None, reason="needs exllamav3")


def on_cuda(name, *values):
    """A parameter set that starts with a backend's name."""
    marks = [*CUDA, _EXLLAMAV3] if name in ("exllamav3", "linear") else CUDA
    return pytest.param(name, *values, marks=marks)


KERNELS = [name for name in BACKENDS if name != "reference"]
EVERYWHERE = [("reference", "cpu"), *(on_cuda(name, "cuda") for name in BACKENDS)]
