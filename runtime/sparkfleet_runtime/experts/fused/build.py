"""python -m sparkfleet_runtime.experts.fused.build: compile the kernels, to a library beside their sources.

It takes nvcc from CUDA_HOME or the PATH, the architectures from TORCH_CUDA_ARCH_LIST or this machine's
GPU, and the number of compilers from MAX_JOBS.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ...errors import InputError, SparkfleetError
from . import library
from .plan import SHAPES

# At its default level ptxas reads so far ahead that it spills registers on a GB10.
_FLAGS = ("-std=c++20", "-O3", "-Xcompiler=-fPIC", "-Xptxas=-v,--register-usage-level=2")
_OLDEST = 90  # for overlapped launches and stmatrix


def find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which(f"{home}/bin/nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def architectures(listed: str) -> list[str]:
    """From torch's notation, "9.0;12.1a", to nvcc's: 90 and 121a."""
    found = []
    for name in listed.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(?:\+ptx)?", name.lower())
        if not match or int(match[1] + match[2]) < _OLDEST:
            raise InputError(f"The kernels cannot be built for {name!r}. Name 9.0 or later: a GB10 is 12.1.")
        found.append("".join(match.groups()))
    if not found:
        raise InputError("There is no GPU to build for. Set TORCH_CUDA_ARCH_LIST: a GB10 is 12.1.")
    return found


def build(target: Path, targets: Sequence[str], jobs: int) -> str:
    """Returns the compiler's report of each kernel's registers and spills."""
    codes = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in targets]
    # In the target's folder, so that the finished library can take its place in one step.
    with tempfile.TemporaryDirectory(prefix=".build-", dir=target.parent) as work:
        units = {Path(work, f"{index}.o"): unit for index, unit in enumerate(_units())}
        with ThreadPoolExecutor(jobs) as pool:
            report = "".join(
                pool.map(lambda out: _nvcc(*_FLAGS, *codes, "-c", *units[out], "-o", out), units)
            )
        _nvcc("-shared", *codes, *units, "-o", linked := Path(work, target.name))
        linked.replace(target)
    return report


def _units() -> Iterator[list[str | Path]]:
    for shape in reversed(SHAPES):  # the slowest first
        sizes = (f"-D{name.upper()}={value:d}" for name, value in shape._asdict().items())
        yield [*sizes, f"-DNAME={shape.symbol}", library.SOURCES / "project.cu"]
    for name in ("route", "activate", "combine", "sums"):
        yield [library.SOURCES / f"{name}.cu"]


def _nvcc(*arguments: str | Path) -> str:
    if not (nvcc := find_nvcc()):
        raise SparkfleetError("There is no nvcc. Install the CUDA toolkit, or set CUDA_HOME to its folder.")
    done = subprocess.run([nvcc, *arguments], capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise SparkfleetError(f"{nvcc} failed:\n{done.stdout}{done.stderr}")
    return done.stderr


def _installed() -> str:
    gpus = range(torch.cuda.device_count())
    return " ".join({"{}.{}".format(*torch.cuda.get_device_capability(gpu)) for gpu in gpus})


def main(arguments: list[str] | None = None) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(arguments)
    target, jobs = library.path(), os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    try:
        if not jobs.isdecimal() or not int(jobs):
            raise InputError(f"MAX_JOBS is {jobs!r}. Give a positive number, or leave it out.")
        build(target, architectures(os.environ.get("TORCH_CUDA_ARCH_LIST") or _installed()), int(jobs))
    except (SparkfleetError, OSError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    for stale in set(target.parent.glob("kernels-*.so")) - {target}:
        stale.unlink()
    print(f"Built {target}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
