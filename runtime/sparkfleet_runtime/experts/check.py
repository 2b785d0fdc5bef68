"""Prove a backend on this machine's device, with random weights and no artifact."""

import math
import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from typing import NamedTuple

import torch
from torch import Tensor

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


def check(name: str, device: torch.device) -> Verdict:
    """The verdict on the first candidate to pass, else on the last; its reason covers all that were tried."""
    reasons = []
    for backend in candidates(name):
        if name == "auto" and device.type != "cuda" and backend.obstacle(device):
            continue  # it is no news that GPU kernels need a GPU
        # Native kernels can end their process or spoil its CUDA context, so each gets its own.
        verdict = judge_apart(backend, device) if device.type == "cuda" else judge(backend, device)
        reasons.append(f"{verdict.backend} {verdict.reason}")
        if verdict.ok:
            break
    return verdict._replace(reason="; ".join(reasons))


def judge(backend: type[Backend], device: torch.device) -> Verdict:
    if obstacle := backend.obstacle(device):
        return Verdict(backend.name, False, None, f"cannot run: {obstacle}")
    try:
        verdict = _compared(backend, device)
        return _tuned(verdict, device) if verdict.ok and backend is Fused else verdict
    except Exception as failure:  # whatever stops a backend is its verdict
        summary = str(failure).partition("\n")[0]
        return Verdict(backend.name, False, None, f"failed with {type(failure).__name__}: {summary}")


def _compared(backend: type[Backend], device: torch.device) -> Verdict:
    errors = list(_errors(backend, device))
    if not all(map(math.isfinite, errors)):
        return Verdict(backend.name, False, None, "gave NaN or infinity")
    error = max(errors)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    reason = f"is {error:.1e} from the float64 reference on {where} (allowed: {TOLERANCE:.0e})"
    return Verdict(backend.name, error <= TOLERANCE, error, reason)


def _tuned(verdict: Verdict, device: torch.device) -> Verdict:
    try:
        timing = time_gears(device)
    except torch.OutOfMemoryError:  # the kernels are right, and their default shapes will do
        return verdict._replace(reason=f"{verdict.reason}, and was not timed for lack of memory")
    reason = f"{verdict.reason}, and {timing.summary()}"
    return verdict._replace(reason=reason, tuning=as_text(timing.tuning))


def judge_apart(backend: type[Backend], device: torch.device, seconds: int = _SECONDS) -> Verdict:
    start = time.monotonic()
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=_prepare, initargs=(seconds,)) as pool:
        try:
            return pool.submit(judge, backend, device).result()
        except BrokenProcessPool:
            late = time.monotonic() - start >= seconds
            reason = f"gave no result in {seconds} s" if late else "crashed its process"
            return Verdict(backend.name, False, None, reason)


def _prepare(seconds: int) -> None:
    os.dup2(2, 1)  # libraries print as they load
    signal.alarm(seconds)  # ends the process, also while it waits for a kernel


def _errors(backend: type[Backend], device: torch.device) -> Iterator[float]:
    # Kernels are picked by shape, so a GPU gets that of GLM-5.3-Flash.
    hidden, width = (4096, 512) if device.type == "cuda" else (256, 128)
    packed = random_experts(hidden, width, _K, device)
    forms, exact = _forms(backend, packed), Reference(packed, _LIMIT, torch.float64)
    for tokens, skew, dtype in _CALLS:
        states, ids, weights = random_inputs(packed, tokens, skew=skew, seed=tokens)
        inputs = (states.to(dtype), ids, weights)
        expected = exact(*inputs, torch.float64)
        for compute in forms:
            yield relative_error(compute(*inputs, torch.float32), expected)
            if backend.capturable:
                yield relative_error(replayed(compute, *inputs), expected)
    if device.type == "cuda":  # this node's compiler built the kernels, so try each of their loops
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
