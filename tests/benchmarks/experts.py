"""Time one rank of one GLM-5.3-Flash layer on a GPU: python -m tests.benchmarks.experts

Prints microseconds a call for each backend, beside the floor that this GPU's copy and matrix rates set.
`linear` is the per-expert loop. Backends that a CUDA graph can hold are timed under replay.
With --dram, Nsight Compute also counts the bytes that the fused kernels move to and from DRAM.
"""

import argparse
import csv
import json
import shutil
import statistics
import subprocess
import sys
from functools import partial
from itertools import groupby, product
from pathlib import Path

import torch

from sparkfleet_runtime.artifact.ranks import DEFAULT_TENSOR_SIZE, STORED_SLICES, TENSOR_SIZES
from sparkfleet_runtime.experts.backends import BACKENDS
from sparkfleet_runtime.experts.backends.reference import Reference
from sparkfleet_runtime.experts.layer import sum_of_slices
from sparkfleet_runtime.experts.samples import random_experts, random_inputs, relative_error
from sparkfleet_runtime.experts.timing import least_bytes
from tests.experts.folders import REAL_K

HIDDEN, WIDTH, TOP_K, LIMIT = 4096, 2048, 8, 10.0
LAYERS = 4  # 2.6 GB on one of four ranks, so that no call finds its weights in the cache
TOKENS = (1, 4, 16, 64, 512, 2048, 4096)
SKEW = {"uniform": 0.0, "skewed": 1.0}


def microseconds(work):
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return 1000 * start.elapsed_time(stop)


def median(work, runs=15):
    return statistics.median([microseconds(work) for _ in range(2 + runs)][2:])


def ceilings():
    """Bytes and floating-point operations a microsecond."""
    source, target = torch.randint(256, (2, 2 << 30), dtype=torch.uint8, device="cuda")
    a, b = torch.randn(2, 8192, 8192, dtype=torch.float16, device="cuda")
    return 2 * source.nbytes / median(lambda: target.copy_(source)), 2 * 8192**3 / median(lambda: a @ b)


def time_graph(layers, calls):
    """One graph holds a pass over all routings. Returns the time a call, and the first call's result."""

    def one_pass():
        return [layers[i % LAYERS](*inputs, torch.float16) for i, inputs in enumerate(calls)]

    one_pass()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = one_pass()
    return median(graph.replay) / len(calls), results[0].clone()


def time_eager(layers, calls):
    """The host bounds these loops, not the cache, so one call a layer is enough."""
    pairs = list(zip(layers, calls, strict=False))
    results = [layer(*inputs, torch.float16) for layer, inputs in pairs]
    times = [microseconds(lambda f=layer, x=inputs: f(*x, torch.float16)) for layer, inputs in pairs]
    return statistics.median(times), results[0]


def random_layers(options):
    """Each is a list of the slices that the rank holds."""
    slices = max(1, STORED_SLICES // options.tp_size) if options.sliced else 1
    width = WIDTH // options.tp_size // slices
    seeds = [range(layer * slices, (layer + 1) * slices) for layer in range(LAYERS)]
    return [[random_experts(HIDDEN, width, REAL_K, "cuda", seed) for seed in layer] for layer in seeds]


def on_backend(name, slices):
    return partial(sum_of_slices, [BACKENDS[name](packed, LIMIT) for packed in slices])


def needed_bytes(slices, ids):
    """The input and the output count once."""
    states = 4 * len(ids) * HIDDEN
    return states + sum(least_bytes(packed, ids) - states for packed in slices)


def routings(slices, routing, tokens, count):
    return [random_inputs(slices[0], tokens, TOP_K, SKEW[routing], seed) for seed in range(count)]


def run_counted(layers, options):
    """Under the profiler: one call a layer for each row of the table, and a marker after each row."""
    fused = [on_backend("fused", slices) for slices in layers]
    for routing, tokens in product(options.routing, options.tokens):
        calls = routings(layers[0], routing, tokens, LAYERS)
        print("needed", sum(needed_bytes(layers[0], ids) for _, ids, _ in calls), file=sys.stderr)
        fused[-1](*calls[-1], torch.float16)  # loads the kernels
        # This flushes what setting up has written, and is not what the first call reads.
        layers[-1][0].trellis.max()
        torch.cuda.synchronize()
        torch.cuda.profiler.start()
        for layer, inputs in zip(fused, calls, strict=True):
            layer(*inputs, torch.float16)
        torch.cuda._sleep(1)
        torch.cuda.profiler.stop()


def dram_ratios():
    """For each row of the table, the bytes that fused reads and writes over those that it must."""
    profiler = (
        "ncu --csv --print-units base --profile-from-start off --clock-control none --cache-control none"
    )
    metrics = ["--metrics", "dram__bytes_read.sum,dram__bytes_write.sum"]
    command = [*profiler.split(), *metrics, sys.executable, "-m", __spec__.name, *sys.argv[1:], "--counted"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"ncu failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    needed = [int(text.split()[1]) for text in done.stderr.splitlines() if text.startswith("needed")]
    counts = csv.DictReader(text for text in done.stdout.splitlines() if text.startswith('"'))
    runs = groupby(counts, lambda count: "spin_kernel" in count["Kernel Name"])
    moved = [
        sum(float(c["Metric Value"].replace(",", "")) for c in run) for marker, run in runs if not marker
    ]
    return [found / least for found, least in zip(moved, needed, strict=True)]


def measure(slices, backends, routing, tokens, rates):
    calls = routings(slices, routing, tokens, max(LAYERS, int(64 / tokens**0.5)))
    size = statistics.mean(needed_bytes(slices, ids) for _, ids, _ in calls)
    width = sum(packed.width for packed in slices)
    row = {
        "routing": routing,
        "tokens": tokens,
        "hit": statistics.mean(len(ids.unique()) for _, ids, _ in calls),
        "MB": size / 1e6,
        "floor": max(size / rates[0], tokens * TOP_K * 6 * HIDDEN * width / rates[1]),
    }
    expected = sum(Reference(packed, LIMIT, torch.float64)(*calls[0], torch.float64) for packed in slices)
    errors = {}
    for name, layers in backends.items():
        row[name], result = (time_graph if BACKENDS[name].capturable else time_eager)(layers, calls)
        errors[name] = relative_error(result, expected)
    return row, errors


def line(cells):
    return "".join(f"{cell:>12,.1f}" if isinstance(cell, float) else f"{cell:>12}" for cell in cells)


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--backends", nargs="+", choices=list(BACKENDS), default=["fused", "exllamav3", "linear"]
    )
    parser.add_argument("--tp-size", type=int, choices=TENSOR_SIZES, default=DEFAULT_TENSOR_SIZE)
    parser.add_argument("--sliced", action="store_true", help="as from a rank-sliced artifact")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--routing", nargs="+", choices=list(SKEW), default=list(SKEW))
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--dram", action="store_true", help="add fused's DRAM bytes, as a multiple of MB")
    parser.add_argument("--counted", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    if options.dram and not shutil.which("ncu"):
        parser.error("--dram needs Nsight Compute's ncu on the PATH")
    return options


def main():
    options = parse()
    layers = random_layers(options)
    if options.counted:
        run_counted(layers, options)
        return
    ratios, rates = dram_ratios() if options.dram else [], ceilings()
    print(f"{torch.cuda.get_device_name()}: {rates[0] / 1e3:,.0f} GB/s, {rates[1] / 1e6:,.0f} TFLOP/s")
    backends = {}
    for name in options.backends:
        if obstacle := BACKENDS[name].obstacle(layers[0][0].device):
            print(f"{name} is left out: {obstacle}")
        else:
            backends[name] = [on_backend(name, slices) for slices in layers]
    print(line(["routing", "tokens", "experts hit", "MB", "floor", *backends, *["DRAM / MB"] * options.dram]))
    rows = []
    for index, (routing, tokens) in enumerate(product(options.routing, options.tokens)):
        row, errors = measure(layers[0], backends, routing, tokens, rates)
        row |= {"hit": float(row["hit"])} | ({"dram": f"{ratios[index]:.2f}"} if ratios else {})
        print(line(row.values()), flush=True)
        rows.append(row | {"errors": errors})
    # torch's max keeps a NaN, Python's may not.
    worst = [f"{torch.tensor([row['errors'][name] for row in rows]).max():.1e}" for name in backends]
    print(f"{'worst relative error, against float64':<60}{line(worst)}")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
