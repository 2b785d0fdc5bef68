"""The memory that one long prompt leaves torch holding, on one rank of GLM-5.3-Flash.

    python -m tests.benchmarks.long_prompt [--apart] [--chunk TOKENS] [--json FILE]

It compares vLLM's own limit on the indexer's logits with the launch's. Needs what tests.benchmarks.prefill
does, and up to 75 GiB of a GPU.

Torch takes the logits from any free block that is large enough, and other kernels may leave such blocks.
With --apart the logits have a memory pool of their own, as on a GPU whose kernels leave none.
"""

import argparse
import json
import os
from functools import partial
from pathlib import Path

import torch

from sparkfleet.models import memory
from sparkfleet_runtime.plugin.launch import PREFILL_CHUNK
from tests.benchmarks.busy import busy_ms
from tests.benchmarks.turns import run_launches, take_turn

VARIABLE = "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB"
LIMITS = ("512", memory.VARIABLES["cuda"][VARIABLE])
PROMPTS = (131_072, 262_000)
GIB = 1 << 30


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--apart", action="store_true")
    parser.add_argument("--chunk", type=int, default=PREFILL_CHUNK, metavar="TOKENS")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--launch", choices=LIMITS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        take_turn(
            options.launch,
            partial(start, options.launch, options.apart, options.chunk),
            partial(measure, options.launch),
        )

    arguments = ["--chunk", str(options.chunk)]
    if options.apart:
        arguments.append("--apart")
    rows = []
    with run_launches("tests.benchmarks.long_prompt", LIMITS, arguments) as folder:
        for limit in LIMITS:
            rows += json.loads((folder / f"{limit}.json").read_text())
    print(f"On {rows[0]['gpu']}")
    print("limit MiB   tokens  GiB more held  largest free block before  busy ms of a late chunk")
    for row in rows:
        print("{limit:>9}{tokens:9}{held_gib:15.2f}{free_gib:27.2f}{chunk_ms:25.0f}".format(**row))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1) + "\n")


def start(limit, apart, chunk):
    os.environ[VARIABLE] = limit
    from tests.benchmarks.lone_rank import LoneRank, configure

    rank = LoneRank(configure("default", more_arguments=["--max-num-batched-tokens", str(chunk)]))
    # Whatever any prompt needs is allocated now.
    prefill(rank, 32_768)
    if apart:
        give_the_logits_a_pool()
    return rank


def give_the_logits_a_pool():
    from vllm.utils import deep_gemm

    pool, kernel = torch.cuda.MemPool(), deep_gemm._fp8_fp4_mqa_logits_impl

    def in_the_pool(*arguments, **options):
        with torch.cuda.use_mem_pool(pool):
            return kernel(*arguments, **options)

    deep_gemm._fp8_fp4_mqa_logits_impl = in_the_pool


def largest_free_block():
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    return max(block["size"] for block in blocks if block["state"] == "inactive")


def measure(limit, rank):
    held, free = torch.cuda.memory_reserved(), largest_free_block()
    results = []
    for tokens in PROMPTS:
        chunk_ms = prefill(rank, tokens)
        results.append(
            {
                "limit": limit,
                "tokens": tokens,
                "held_gib": (torch.cuda.memory_reserved() - held) / GIB,
                "free_gib": free / GIB,
                "chunk_ms": chunk_ms,
                "gpu": torch.cuda.get_device_name(),
            }
        )
    return results


def prefill(rank, tokens):
    """Returns the GPU's busy time in the longest of the last steps."""
    rank.rows.clear()
    request = rank.ask(tokens, tokens, 1)
    while sum(rank.rows) < tokens - 12_000:
        rank.step()
    steps = []
    while request not in rank.generated:
        steps.append(busy_ms(rank.step))
    return max(steps)


if __name__ == "__main__":
    main()
