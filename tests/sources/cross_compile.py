"""Cross-compiles exllamav3's architecture-sensitive units, as a stack pins and patches them, for a GB10.

    python -m tests.sources.cross_compile [--stack FILE] [--all]

It needs nvcc 13 and aarch64-linux-gnu-g++. Flags are exllamav3's own; the headers of torch and of CUDA's
libraries come from the stack's locked aarch64 wheels. Nothing is linked or run.
"""

import argparse
import importlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from sparkfleet.packages import archives, index
from sparkfleet.patches.stacks.series import changes_by_source, plan_stack
from sparkfleet.site.lock import load_lock
from sparkfleet.site.stack import load_stack

CXX = "aarch64-linux-gnu-g++"
WITH_HEADERS = ("torch", "nvidia-cublas", "nvidia-cusparse", "nvidia-cusolver", "nvidia-curand")
CPU_SENSITIVE = re.compile(
    r"immintrin|avx\d*_target|__aarch64__|__x86_64__|AARCH64|_mm_pause|__builtin_(ia32|cpu)"
)
# One instance of each kernel that the expert backends launch, and the module that binds them.
GPU_SENSITIVE = re.compile(
    r"(bindings\.cpp|(exl3_(moe|moe_coop|gemm|comp_unit_3(_cb1)?|moe_inst_k3_cb1|moe_coop_inst_k3)|reconstruct)\.cu)"
)


def unpack_patched(stack, folder):
    fetched = archives.fetch(stack, "exllamav3")
    if fetched.is_dir():
        shutil.copytree(fetched, folder)
    else:
        shutil.unpack_archive(fetched, folder, "zip")
    for path, edit in changes_by_source(plan_stack(stack)).get("exllamav3", {}).items():
        (folder / path).unlink(missing_ok=True)
        if edit.after:
            (folder / path).write_bytes(edit.after.content)


def unpack_headers(stack, folder):
    pins = load_lock(stack)
    for name in WITH_HEADERS:
        with zipfile.ZipFile(index.wheel(pins[name], index.Platform.of(stack))) as wheel:
            wheel.extractall(folder, [member for member in wheel.namelist() if "/include/" in member])
    torch = folder / "torch/include"
    system = [torch, torch / "torch/csrc/api/include", sysconfig.get_path("include")]
    return [f"-I{path}" for path in (*system, *folder.glob("nvidia/*/include"))]


def upstream_build(tree):
    """The arguments that exllamav3 gives to torch's builder."""
    sys.path.insert(0, str(tree))
    sys.modules["exllamav3"] = importlib.util.module_from_spec(importlib.util.find_spec("exllamav3"))
    with mock.patch("torch.utils.cpp_extension.load") as load:
        importlib.import_module("exllamav3.ext")
    return load.call_args.kwargs


def command(unit, build, includes, arch, output):
    from torch.utils.cpp_extension import COMMON_NVCC_FLAGS

    common = ["-std=c++20", "-w", "-DTORCH_EXTENSION_NAME=exllamav3_ext", "-DTORCH_API_INCLUDE_EXTENSION_H"]
    common += [f"-I{path}" for path in build["extra_include_paths"]] + includes + ["-c", unit, "-o", output]
    if unit.suffix != ".cu":
        cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
        return [CXX, "-fPIC", f"-I{cuda}", *build["extra_cflags"], *common]
    target = [f"-gencode=arch=compute_{arch},code=sm_{arch}", "-ccbin", CXX, "-Xcompiler=-fPIC"]
    # Under a cross compiler, nvcc does not look in its own folders.
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    return [
        "nvcc",
        *target,
        f"-I{cuda}",
        f"-I{cuda}/cccl",
        *COMMON_NVCC_FLAGS,
        *build["extra_cuda_cflags"],
        *common,
    ]


def compile_unit(unit, build, includes, arch):
    output, start = unit.with_name(unit.name + ".o"), time.monotonic()
    done = subprocess.run(command(unit, build, includes, arch, output), capture_output=True, text=True)
    is_aarch64 = done.returncode == 0 and output.read_bytes()[18:20] == (183).to_bytes(2, "little")
    print(f"{'ok' if is_aarch64 else 'FAILED':6} {time.monotonic() - start:4.0f} s  {unit.name}", flush=True)
    if not is_aarch64:
        print(done.stderr[-3000:], flush=True)
    return is_aarch64


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stack", default=Path(__file__).parents[2] / "inventories/stacks/gb10.toml")
    parser.add_argument("--all", action="store_true", help="every unit")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if missing := [tool for tool in ("nvcc", CXX) if not shutil.which(tool)]:
        sys.exit(f"Install {' and '.join(missing)} first.")
    stack = load_stack(options.stack)
    os.environ["TORCH_CUDA_ARCH_LIST"] = stack.cuda.arch
    arch = stack.cuda.arch.replace(".", "")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        unpack_patched(stack, Path(scratch, "tree"))
        includes = unpack_headers(stack, Path(scratch, "headers"))
        build = upstream_build(Path(scratch, "tree"))
        units = [
            unit
            for unit in map(Path, build["sources"])
            if options.all
            or GPU_SENSITIVE.fullmatch(unit.name)
            or CPU_SENSITIVE.search(unit.read_text("utf-8"))
        ]
        results = list(pool.map(lambda unit: compile_unit(unit, build, includes, arch), units))
    print(
        f"{sum(results)} of {len(units)} units compiled for aarch64 and sm_{arch}, "
        f"out of {len(build['sources'])}"
    )
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
