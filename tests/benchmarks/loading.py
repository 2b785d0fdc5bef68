"""Load one rank of a real-size layer from a cold disk: python -m tests.benchmarks.loading [--device cuda]

Writes a 2.6 GB layer, then compares the loader with a `get_tensor` loop and with one sequential read.
Each run has its own process and starts with the files out of the page cache. Linux only.
"""

import argparse
import ctypes
import mmap
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from safetensors import safe_open

from sparkfleet_runtime.artifact import open_artifact
from sparkfleet_runtime.experts import load_experts
from tests.experts.folders import LAYER, REAL_K, random_ranks, write_layer

RANK = 1
MIB = 1 << 20


def shards(root):
    return sorted(root.glob("layers/*.safetensors"))


def write(root):
    write_layer(root, random_ranks(REAL_K, 4096, 512))
    os.sync()


def sequential(root, device):
    buffer, size = bytearray(8 * MIB), 0
    for file in shards(root):
        with file.open("rb", buffering=0) as stream:
            while count := stream.readinto(buffer):
                size += count
    return size, 0


def get_tensor_loop(root, device):
    tensors = []
    for file in shards(root):
        with safe_open(file, "pt") as shard:
            names = [name for name in shard.keys() if f".rank{RANK}." in name]  # noqa: SIM118
            tensors += [shard.get_tensor(name).to(device, copy=True) for name in names]
    size = sum(tensor.nbytes for tensor in tensors)
    return size, size


def loader(root, device):
    size = load_experts(open_artifact(root).experts(LAYER, RANK)[0], device).nbytes
    return size, size


def cached_bytes(file):
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY) as view:
        pages = ctypes.create_string_buffer(-(-len(view) // mmap.PAGESIZE))
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(view)))
        if ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(view)), pages):
            raise OSError(f"mincore failed on {file}")
    return pages.raw.count(1) * mmap.PAGESIZE


def counter(file, name):
    return int(re.search(rf"^{name}:\s+(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[1])


def measure(method, root, device):
    """Seconds, MB/s of wanted bytes, then MiB: read from disk, held beyond the weights, left in the cache."""
    torch.ones(1, device=device).cpu()
    for file in shards(root):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    resident, read, start = counter("status", "VmRSS"), counter("io", "read_bytes"), time.perf_counter()
    size, kept = method(root, device)
    seconds = time.perf_counter() - start
    held = 1024 * (counter("status", "VmHWM") - resident) - (kept if device == "cpu" else 0)
    sizes = (counter("io", "read_bytes") - read, held, sum(map(cached_bytes, shards(root))))
    return seconds, size / seconds / 1e6, *(value / MIB for value in sizes)


def apart(function, *arguments):
    # This process has run no torch operation, so a fork is safe, and saves importing torch again.
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    parser.add_argument("--runs", type=int, default=3)
    options, methods = parser.parse_args(), (sequential, get_tensor_loop, loader)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        apart(write, root := Path(folder))
        runs = [[apart(measure, m, root, options.device) for m in methods] for _ in range(options.runs)]
    rows = [[*map(statistics.median, zip(*own, strict=True))] for own in zip(*runs, strict=True)]
    print(f"{'':<16}{'seconds':>9}{'MB/s':>12}{'MiB read':>12}{'MiB extra':>12}{'MiB cached':>12}")
    for method, (seconds, *rest) in zip(methods, rows, strict=True):
        print(f"{method.__name__:<16}{seconds:>9.2f}" + "".join(f"{value:>12,.0f}" for value in rest))
    disk, loop, ours = (row[1] for row in rows)
    print(f"loader: {ours / loop:.1f} times the loop, {ours / disk:.0%} of the sequential rate")


if __name__ == "__main__":
    main()
