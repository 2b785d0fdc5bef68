"""The compiled kernels, and their C interface."""

import ctypes
import hashlib
from functools import cache
from pathlib import Path

import numpy as np

from ...errors import SparkfleetError
from .plan import SHAPES

SOURCES = Path(__file__).parent / "cuda"
MATRIX = np.dtype([("offset", np.int64), ("k", np.int32), ("largest_svh", np.float32)])  # as in call.cuh


class Call(ctypes.Structure):
    """As in cuda/call.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("trellis", "scales", "matrices")),
        *((name, ctypes.c_void_p) for name in ("states", "prescales", "ids", "weights", "out")),
        *((name, ctypes.c_void_p) for name in ("batches", "order", "products", "inner", "factors", "shares")),
        *((name, ctypes.c_void_p) for name in ("sizes", "sums", "places")),
        *((name, ctypes.c_int) for name in ("experts", "hidden", "width")),
        ("limit", ctypes.c_float),
        *((name, ctypes.c_int) for name in ("tokens", "top_k", "long_ids", "states_dtype", "out_dtype")),
        *((name, ctypes.c_int) for name in ("batch_count", "batch_groups", "routed")),
        *((name, ctypes.c_int) for name in ("splits", "split_stages", "passes", "first_column", "columns")),
        *((name, ctypes.c_int) for name in ("reuse_batches", "warm_batches", "backwards", "together")),
    )


@cache
def path() -> Path:
    """Named after its sources, so that a stale build is never loaded."""
    digest = hashlib.sha256(repr(SHAPES).encode())
    for source in sorted(SOURCES.glob("*.cu*")):
        digest.update(source.read_bytes())
    return SOURCES.parent / f"kernels-{digest.hexdigest()[:16]}.so"


@cache
def load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(path()))
    library.describe_error.restype = ctypes.c_char_p
    return library


def launch(symbol: str, call: Call, stream: int) -> None:
    if error := getattr(load(), symbol)(ctypes.byref(call), ctypes.c_void_p(stream)):
        raise SparkfleetError(
            f"The fused expert kernel did not start: {load().describe_error(error).decode()}. "
            "Build it for this GPU, whose architecture a stack names in cuda.arch, or use another backend."
        )
