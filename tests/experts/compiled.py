"""Keeps what nvcc compiles, as ccache does, since the kernels take minutes and seldom change."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from sparkfleet_runtime.experts.fused import build, library

_VARIABLES = ("NVCC_APPEND_FLAGS", "NVCC_CCBIN", "NVCC_PREPEND_FLAGS")
_real_nvcc = build._nvcc


def nvcc(*arguments):
    """As `build._nvcc`. Only a unit that compiles is kept, so links and failures are always new."""
    # Imported late, so that the GPU tests run without the controller.
    from sparkfleet.packages.cache import cache_dir

    if "-c" not in arguments:
        return _real_nvcc(*arguments)
    *options, flag, output = arguments
    assert flag == "-o"
    kept = cache_dir("test-kernels") / _key(options)
    if not kept.exists():
        _keep(kept, output, _real_nvcc(*arguments))
    shutil.copyfile(kept / "unit.o", output)
    return (kept / "report").read_text()


def _key(options):
    sources = {path.name: path.read_bytes() for path in sorted(library.SOURCES.iterdir())}
    # Without the checkout's path, so that all checkouts share the objects.
    words = [str(option).removeprefix(str(library.SOURCES)) for option in options]
    variables = [os.environ.get(name) for name in _VARIABLES]
    inputs = (_versions(), variables, words, sources)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]


@cache
def _versions():
    return [subprocess.check_output([program, "--version"]) for program in (build.find_nvcc(), "gcc")]


def _keep(folder, unit, report):
    """The folder appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        shutil.copyfile(unit, draft / "unit.o")
        (draft / "report").write_text(report)
        try:
            draft.rename(folder)
        except OSError:
            # Another run may have been first.
            if not folder.exists():
                raise
