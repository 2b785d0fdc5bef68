"""Import exllamav3, which only CUDA nodes have."""

import os
from importlib import import_module
from typing import Any

import torch


def exllamav3(module: str) -> Any:
    # Left alone, the import switches torch's allocator to expandable segments under its host program.
    os.environ.setdefault("EXL3_EXPANDABLE_SEGMENTS", "0")
    return import_module(f"exllamav3.{module}")


def extension() -> Any:
    return exllamav3("ext").exllamav3_ext


def missing(device: torch.device, *functions: str) -> str | None:
    """What keeps these functions of exllamav3's extension from running on `device`, if anything."""
    if device.type != "cuda":
        return f"it needs a CUDA device, not {device.type}"
    try:
        found = extension()
    except Exception as error:  # the import may compile or link the extension, and fail in any way
        return f"exllamav3 does not import ({type(error).__name__}: {error})"
    absent = [name for name in functions if not hasattr(found, name)]
    return f"this exllamav3 lacks {' and '.join(absent)}, which 1.6.5 has" if absent else None
