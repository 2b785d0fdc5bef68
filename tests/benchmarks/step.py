"""What one rank of GLM-5.3-Flash reads from DRAM for a generated token, counted by Nsight Compute.

    python -m tests.benchmarks.step [--json FILE] [--batches 1 4 8] [--mtp-experts bf16|exl3]

Needs a GPU with 32 GiB, vLLM, this project installed, the `fused` kernels built, and `ncu`. docs/speed.md has
the method.
"""

import argparse
import csv
import json
import shutil
import statistics
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import torch

from tests.benchmarks.busy import busy_ms
from tests.benchmarks.turns import run_launches, take_turn

LAUNCHES = ("plain", "default")
CONTEXT = 8000
COUNTED_STEPS = 2
UNCOUNTED_STEPS = 60  # over which the tokens of a step are averaged
TIMED_STEPS = 10

_MODULE = "tests.benchmarks.step"
_READ, _WRITTEN = "dram__bytes_read.sum", "dram__bytes_write.sum"
_NCU = [
    *("ncu", "--metrics", f"{_READ},{_WRITTEN}", "--profile-from-start", "off"),
    # A graph counts as a whole, and the cache and the clocks stay as serving leaves them.
    *("--graph-profiling", "graph", "--cache-control", "none", "--clock-control", "none"),
    *("--csv", "--print-units", "base"),
]
_MARKER = "spin_kernel"  # which torch.cuda._sleep launches


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 8], choices=range(1, 9))
    parser.add_argument("--mtp-experts", default="bf16", choices=["bf16", "exl3"], help="as they are stored")
    parser.add_argument("--launch", choices=LAUNCHES, help=argparse.SUPPRESS)
    parser.add_argument("--timed", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        measure = time_steps if options.timed else count_steps
        take_turn(options.launch, partial(start, options), partial(measure, options.batches))
    if not shutil.which("ncu"):
        sys.exit("There is no ncu on the PATH. Install Nsight Compute.")

    passed_on = ["--mtp-experts", options.mtp_experts, "--batches", *map(str, options.batches)]
    rows = counted_rows(passed_on)
    # ncu adds to the time of every kernel, so the launches start once more without it.
    with run_launches(_MODULE, LAUNCHES, [*passed_on, "--timed"]) as folder:
        for row in rows:
            times = json.loads((folder / f"{row['launch']}.json").read_text())
            row["gpu_busy_ms_per_step"] = times[str(row["batch"])]
    print_table(rows)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1) + "\n")


def counted_rows(arguments):
    def counting(launch):
        return [*_NCU, "--log-file", f"{launch}.csv"]

    rows = []
    with run_launches(_MODULE, LAUNCHES, arguments, counting) as folder:
        for launch in LAUNCHES:
            counted = iter(read_counters((folder / f"{launch}.csv").read_text()))
            for facts in json.loads((folder / f"{launch}.json").read_text()):
                steps = [next(counted) for _ in range(COUNTED_STEPS)]
                rows.append(make_row(launch, facts, steps))
    return rows


def start(options):
    from tests.benchmarks.lone_rank import LoneRank, configure

    rank = LoneRank(configure(options.launch, options.mtp_experts))
    # Whatever still compiles does so now.
    for batch in options.batches:
        rank.start_decoding(batch, CONTEXT)
    return rank


def time_steps(batches, rank):
    def take_steps():
        for _ in range(TIMED_STEPS):
            rank.step()

    times = {}
    for batch in batches:
        rank.start_decoding(batch, CONTEXT)
        times[batch] = busy_ms(take_steps) / TIMED_STEPS
    return times


def count_steps(batches, rank):
    from tests.benchmarks.lone_rank import ACCEPTANCE
    from tests.benchmarks.weights import bytes_read

    results = []
    for batch in batches:
        rank.start_decoding(batch, CONTEXT)
        before = sum(rank.generated.values())
        for _ in range(UNCOUNTED_STEPS):
            rank.step()
        seen = (sum(rank.generated.values()) - before) / UNCOUNTED_STEPS

        drafts = rank.rows[-1] // batch - 1
        weights = Counter()
        for _ in range(COUNTED_STEPS):
            rank.reroute()
            count_one_step(rank)
            assert rank.rows[-1] == batch * (1 + drafts), f"a step had {rank.rows[-1]} rows"
            weights.update(bytes_read(rank, batch, drafts))
        results.append(
            {
                "batch": batch,
                "drafts": drafts,
                "tokens_per_step": batch * sum(ACCEPTANCE**draft for draft in range(drafts + 1)),
                "tokens_per_step_seen": seen,
                "gpu": torch.cuda.get_device_name(),
                "weights": {kind: size / COUNTED_STEPS for kind, size in weights.items()},
            }
        )
    return results


def count_one_step(rank):
    torch.cuda.synchronize()
    torch.cuda.profiler.start()
    torch.cuda._sleep(0)
    rank.step()
    torch.cuda.synchronize()
    torch.cuda.profiler.stop()


def read_counters(report):
    """Each counted step's sums, by metric."""
    steps = []
    table = [line for line in report.splitlines() if line.startswith('"')]
    if not table:
        sys.exit(f"{report}\nncu counted nothing. It needs permission to read the GPU's counters.")
    for line in csv.DictReader(table):
        metric = line["Metric Name"]
        if _MARKER not in line["Kernel Name"]:
            steps[-1][metric] += float(line["Metric Value"].replace(",", ""))
        elif metric == _READ:
            steps.append(Counter())
    return steps


def make_row(launch, facts, steps):
    read = statistics.mean(step[_READ] for step in steps)
    written = statistics.mean(step[_WRITTEN] for step in steps)
    kinds = facts.pop("weights")
    kinds["states, cache and the rest"] = read - sum(kinds.values())
    kinds["written"] = written
    return {
        "launch": launch,
        **facts,
        "gb_per_token": read / 1e9 / facts["tokens_per_step"],
        "gb_per_token_with_writes": (read + written) / 1e9 / facts["tokens_per_step"],
        "gb_per_step_by_kind": {kind: size / 1e9 for kind, size in kinds.items()},
    }


def print_table(rows):
    def line(title, values):
        print(f"{title:32}" + "".join(f"{value:>10}" for value in values))

    print(rows[0]["gpu"])
    for key in ("launch", "batch", "drafts"):
        line(key, [row[key] for row in rows])
    for kind in rows[-1]["gb_per_step_by_kind"]:
        line(f"GB {kind}", [f"{row['gb_per_step_by_kind'].get(kind, 0):.3f}" for row in rows])
    for key in ("gpu_busy_ms_per_step", "tokens_per_step", "tokens_per_step_seen"):
        line(key, [f"{row[key]:.2f}" for row in rows])
    for key in ("gb_per_token", "gb_per_token_with_writes"):
        line(key, [f"{row[key]:.3f}" for row in rows])


if __name__ == "__main__":
    main()
