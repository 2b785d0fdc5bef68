"""The backends by name, and the choice among them."""

import logging

import torch

from ...errors import InputError, SparkfleetError
from .base import Backend
from .exllamav3 import ExLlamaV3
from .fused import Fused
from .linear import Linear
from .reference import Reference

__all__ = ["BACKENDS", "Backend", "candidates", "choose"]

_PREFERENCE: tuple[type[Backend], ...] = (Fused, ExLlamaV3, Linear, Reference)
BACKENDS = {backend.name: backend for backend in _PREFERENCE}


def candidates(name: str) -> list[type[Backend]]:
    """What `name` may stand for, best first."""
    if name == "auto":
        return list(BACKENDS.values())
    if name not in BACKENDS:
        raise InputError(f"There is no expert backend {name!r}. Use one of: auto, {', '.join(BACKENDS)}.")
    return [BACKENDS[name]]


def choose(name: str, device: torch.device) -> type[Backend]:
    """The best candidate that `device` and the installed libraries allow."""
    obstacles: list[str] = []
    for backend in candidates(name):
        if obstacle := backend.obstacle(device):
            obstacles.append(f"Expert backend {backend.name} cannot run: {obstacle}.")
            continue
        if obstacles and device.type == "cuda":
            logging.getLogger(__name__).warning("%s Using the slower %s.", " ".join(obstacles), backend.name)
        return backend
    raise SparkfleetError(f"{' '.join(obstacles)} Choose the backend auto, which takes one that can.")
