"""Prove a backend on this machine's device, with random weights and no artifact."""

import math
import os
import signal
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from typing import NamedTuple

import torch
from torch import Tensor

from ..artifact.config import PUBLISHED_WIDTH
from ..artifact.ranks import DEFAULT_TENSOR_SIZE, HADAMARD, slice_widths
from .backends import Backend, candidates
from .backends.fused import Fused
from .backends.reference import Reference
from .fused.tuning import EVERY, as_text
from .packed import PackedExperts
from .samples import random_experts, random_inputs, relative_error, staircase_inputs
from .timing import time_gears

TOLERANCE = 3e-3  # relative L2, against the reference in float64
_LIMIT = 10.0
_SECONDS = 240  # for each backend
_K = (4, 2, 3) * 4
# (tokens, skew, dtype): decode and prefill take different kernels, and skew overfills an expert's batch.
_CALLS = (
    (1, 0, torch.float16),
    (5, 0, torch.bfloat16),
    (48, 1, torch.float16),
    (600, 100, torch.bfloat16),
)
# Among 288 experts, these token counts reach every block shape of the fused backend.
STAIRCASES = (2, 8, 100, 400, 1000, 2400)


class Verdict(NamedTuple):
    backend: str
    ok: bool
    error: float | None  # the worst relative error, where one was measured
    reason: str
    tuning: str | None = None  # for SPARKFLEET_TUNING, if the backend has block shapes to choose from


def check(name: str, device: torch.device, tp_size: int = DEFAULT_TENSOR_SIZE) -> Verdict:
    """The verdict on the first candidate to pass, else on the last; its reason covers all that were tried."""
    # Kernels are picked by shape. The layout of the artifact is not known here, so both are tried.
    widths = slice_widths(PUBLISHED_WIDTH, tp_size)
    reasons = []
    for backend in candidates(name):
        if name == "auto" and device.type != "cuda" and backend.obstacle(device):
            continue  # it is no news that GPU kernels need a GPU
        # Native kernels can end their process or spoil its CUDA context, so each gets its own.
        if device.type == "cuda":
            verdict = judge_apart(backend, device, widths)
        else:
            verdict = judge(backend, device, widths)
        reasons.append(f"{verdict.backend} {verdict.reason}")
        if verdict.ok:
            break
    return verdict._replace(reason="; ".join(reasons))


def judge(backend: type[Backend], device: torch.device, widths: Sequence[int]) -> Verdict:
    if obstacle := backend.obstacle(device):
        return Verdict(backend.name, False, None, f"cannot run: {obstacle}")
    try:
        verdict = _compared(backend, device, widths)
        return _tuned(verdict, device, widths) if verdict.ok and backend is Fused else verdict
    except Exception as failure:  # whatever stops a backend is its verdict
        summary = str(failure).partition("\n")[0]
        return Verdict(backend.name, False, None, f"failed with {type(failure).__name__}: {summary}")


def _compared(backend: type[Backend], device: torch.device, widths: Sequence[int]) -> Verdict:
    errors: list[float] = []
    for width in widths:
        errors += _errors_at(width, backend, device)
    if device.type == "cuda":
        errors += _errors_of_each_loop(backend, device)
    if not all(map(math.isfinite, errors)):
        return Verdict(backend.name, False, None, "gave NaN or infinity")
    error = max(errors)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    reason = f"is {error:.1e} from the float64 reference on {where} (allowed: {TOLERANCE:.0e})"
    return Verdict(backend.name, error <= TOLERANCE, error, reason)


def _tuned(verdict: Verdict, device: torch.device, widths: Sequence[int]) -> Verdict:
    try:
        timings = {width: time_gears(device, width) for width in widths}
    except torch.OutOfMemoryError:  # the kernels are right, and their default shapes will do
        return verdict._replace(reason=f"{verdict.reason}, and was not timed for lack of memory")
    reason = f"{verdict.reason}, and at a width of {widths[0]:,} {timings[widths[0]].summary()}"
    tuning = as_text({width: timing.tuning for width, timing in timings.items()})
    return verdict._replace(reason=reason, tuning=tuning)


def judge_apart(
    backend: type[Backend], device: torch.device, widths: Sequence[int], seconds: int = _SECONDS
) -> Verdict:
    start = time.monotonic()
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=_prepare, initargs=(seconds,)) as pool:
        try:
            return pool.submit(judge, backend, device, widths).result()
        except BrokenProcessPool:
            late = time.monotonic() - start >= seconds
            reason = f"gave no result in {seconds} s" if late else "crashed its process"
            return Verdict(backend.name, False, None, reason)


def _prepare(seconds: int) -> None:
    os.dup2(2, 1)  # libraries print as they load
    signal.alarm(seconds)  # ends the process, also while it waits for a kernel


def _errors_at(width: int, backend: type[Backend], device: torch.device) -> Iterator[float]:
    # A GPU gets the shape of GLM-5.3-Flash, which would take a CPU too long.
    shape = (4096, width) if device.type == "cuda" else (256, max(HADAMARD, width // 4))
    packed = random_experts(*shape, _K, device)
    forms, exact = _forms(backend, packed), Reference(packed, _LIMIT, torch.float64)
    for tokens, skew, dtype in _CALLS:
        states, ids, weights = random_inputs(packed, tokens, skew=skew, seed=tokens)
        inputs = (states.to(dtype), ids, weights)
        expected = exact(*inputs, torch.float64)
        for compute in forms:
            yield relative_error(compute(*inputs, torch.float32), expected)
            if backend.capturable:
                yield relative_error(replayed(compute, *inputs), expected)


def _errors_of_each_loop(backend: type[Backend], device: torch.device) -> Iterator[float]:
    """This node's compiler built the kernels, so each of their inner loops is tried."""
    packed = random_experts(256, 128, (2, 3, 4) * 96, device)
    forms, exact = _forms(backend, packed), Reference(packed, _LIMIT, torch.float64)
    for tokens in STAIRCASES:
        states, ids, weights = staircase_inputs(packed, tokens)
        # Rows that are too small for fp16 take the same loops of `fused` as those that are too large.
        for size in (1, 2**-14) if backend is Fused else (1,):
            inputs = (states * size, ids, weights)
            expected = exact(*inputs, torch.float64)
            for compute in forms:
                yield relative_error(compute(*inputs, torch.float32), expected)


def _forms(backend: type[Backend], packed: PackedExperts) -> list[Backend]:
    """Together they hold every gear that a tuning can name."""
    if backend is Fused:
        return [Fused(packed, _LIMIT, tuning) for tuning in EVERY]
    return [backend(packed, _LIMIT)]


def replayed(compute: Backend, *inputs: Tensor) -> Tensor:
    """The result of a CUDA graph that was captured on other inputs."""
    states, ids, weights = static = [torch.zeros_like(tensor) for tensor in inputs]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = compute(states, ids, weights, torch.float32)
    for target, source in zip(static, inputs, strict=True):
        target.copy_(source)
    graph.replay()
    return out.clone()
