"""Finding FlagGems, and loading its three kernels without the rest of the library."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

SOURCE = "FLAGGEMS_SOURCE"
_FUSED = "flag_gems.runtime.backend._arm.fused"
_LAUNCHERS = {
    "rope": ("patch_qwen3_rope", "_rope_bf16_jit"),
    "rmsnorm": ("patch_qwen3_rmsnorm", "_rms_norm"),
    "add_rmsnorm": ("fused_add_rms_norm", "fused_add_rms_norm"),
}
# Their initializers import hundreds of other kernels, some of which need one particular build of Triton.
_BARE = ("flag_gems", "flag_gems.utils", _FUSED)


class Unavailable(Exception):
    """Why a fusion cannot be used."""


class Absent(Unavailable):
    """There is no FlagGems at all."""


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Compilers and libraries fail in any way they like, and none may stop the operator's script."""
    try:
        yield
    except Unavailable:
        raise
    except Exception as error:
        said = " ".join(str(error).split())[-300:]
        raise Unavailable(f"{what} ({type(error).__name__}: {said})") from error


def interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def locate() -> Path:
    """The package's folder."""
    if source := os.environ.get(SOURCE):
        checkout = Path(os.path.expanduser(source)).absolute()
        for folder in (checkout / "src/flag_gems", checkout / "flag_gems"):
            if os.path.isdir(folder):
                return folder
        raise Absent(f"{SOURCE} is {source}, which has no src/flag_gems. Name a checkout of FlagGems")
    spec = importlib.util.find_spec("flag_gems")
    if not spec or not spec.origin:
        raise Absent(f"this Python has no FlagGems. Use the fusions' environment, or set {SOURCE}")
    return Path(spec.origin).parent


@cache
def load() -> dict[str, Callable[..., Any]]:
    """By fusion, the function that launches its kernel."""
    package = locate()
    if not _folder(package, _FUSED).is_dir():
        raise Unavailable(f"{package} has no ARM fusions. Use FlagGems v5.3.4")
    with explained("Triton cannot be used"):
        _prepare_triton()
    with explained(f"the kernels in {package} do not import"), _borrowed(package):
        return {
            fusion: getattr(importlib.import_module(f"{_FUSED}.{module}"), name)
            for fusion, (module, name) in _LAUNCHERS.items()
        }


def _prepare_triton() -> None:
    if interpreted():
        from . import interpreter

        interpreter.teach_bfloat16()
    elif "cpu" in importlib.import_module("triton.backends").backends:
        os.environ["TRITON_CPU_BACKEND"] = "1"  # it would choose the GPU
    else:
        raise Unavailable("this Triton has no CPU backend. Install a CPU build, or try `verify --interpret`")


@contextmanager
def _borrowed(package: Path) -> Iterator[None]:
    """Leaves `sys.modules` as it was, so that a script's own `import flag_gems` gets the whole library."""
    theirs, vendor = _take_modules(), os.environ.get("GEMS_VENDOR")
    os.environ["GEMS_VENDOR"] = "arm"  # beside a GPU, detection picks nvidia
    for name in _BARE:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(_folder(package, name))]
    try:
        yield
    finally:
        _take_modules()
        sys.modules.update(theirs)
        del os.environ["GEMS_VENDOR"]
        os.environ.update({} if vendor is None else {"GEMS_VENDOR": vendor})


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "flag_gems"}


def _folder(package: Path, module: str) -> Path:
    return package.joinpath(*module.split(".")[1:])
