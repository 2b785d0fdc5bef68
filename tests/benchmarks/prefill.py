"""A long prompt on one rank of GLM-5.3-Flash, in chunks of several sizes, while another stream decodes.

    python -m tests.benchmarks.prefill [--json FILE]

Times are the GPU's busy time, since a host's Python varies more than its GPU. The other stream gets its
tokens once a step, so the longest step is its delay. Needs what tests.benchmarks.step does, but for `ncu`.
"""

import argparse
import json
import random
from functools import partial
from pathlib import Path

import torch

from tests.benchmarks.busy import busy_ms
from tests.benchmarks.turns import run_launches, take_turn

LAUNCHES = ("plain", "default")
CHUNKS = (2048, 4096, 8192)
PROMPT = 16384


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--launch", choices=LAUNCHES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        take_turn(options.launch, partial(start, options.launch), partial(measure, options.launch))

    rows = []
    with run_launches("tests.benchmarks.prefill", LAUNCHES) as folder:
        for launch in LAUNCHES:
            rows += json.loads((folder / f"{launch}.json").read_text())
    print(f"{PROMPT:,} tokens on {rows[0]['gpu']}")
    print("launch   chunk  busy ms  longest step  rows of each step")
    for row in rows:
        print("{launch:8}{chunk:6}{busy_ms:9.0f}{longest_step_ms:14.0f}  {rows}".format(**row))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1) + "\n")


def start(launch):
    from tests.benchmarks.lone_rank import LoneRank, configure

    rank = LoneRank(configure(launch, more_arguments=["--max-num-batched-tokens", str(max(CHUNKS))]))
    rank.start_decoding(1, 1000)
    # Whatever still compiles does so now.
    for chunk in CHUNKS:
        prefill(rank, chunk, rank.step)
    return rank


def measure(launch, rank):
    results = []
    for chunk in CHUNKS:
        rank.rows.clear()
        steps = prefill(rank, chunk, partial(busy_ms, rank.step))
        # The engine runs a step ahead, so the last only decodes.
        del steps[-1], rank.rows[-1]
        results.append(
            {
                "launch": launch,
                "chunk": chunk,
                "busy_ms": sum(steps),
                "longest_step_ms": max(steps),
                "rows": list(rank.rows),
                "gpu": torch.cuda.get_device_name(),
            }
        )
    return results


def prefill(rank, chunk, step):
    """What `step` returned, each time."""
    rank.scheduler.max_num_scheduled_tokens = chunk
    request = rank.ask(random.random(), PROMPT, 1)
    results = []
    while request not in rank.generated:
        results.append(step())
    return results


if __name__ == "__main__":
    main()
