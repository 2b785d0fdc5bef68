"""One rank of a timed all-reduce, which prints one JSON object.

python -m sparkfleet_runtime.all_reduce DEVICE ADDRESS PORT RANK SIZE
"""

import json
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

_TOKEN = 4096  # values that a layer sums for one token
_BULK = {"cuda": 1 << 25, "cpu": 1 << 19}
_REPEATS = {"cuda": 20, "cpu": 3}
_PATIENCE = timedelta(seconds=120)


def measure(device: torch.device) -> dict[str, float]:
    size = dist.get_world_size()
    # Small integers are exact in bfloat16, and differ by rank and by place.
    pattern = (torch.arange(_BULK[device.type], device=device) % 7).bfloat16()
    values = pattern * (dist.get_rank() + 1)
    dist.all_reduce(values)
    correct = torch.equal(values, pattern * (size * (size + 1) // 2))
    # In a ring each link carries this much: NCCL's "bus bandwidth".
    bits = 8 * values.nbytes * 2 * (size - 1) / size
    return {
        "correct": correct,
        "microseconds": _seconds(values.new_zeros(_TOKEN)) * 1e6,
        "gbits": bits / _seconds(values.zero_()) / 1e9,
    }


def _seconds(values: torch.Tensor) -> float:
    def run(times: int) -> float:
        start = time.perf_counter()
        for _ in range(times):
            dist.all_reduce(values)
        values[0].item()  # waits for the device
        return (time.perf_counter() - start) / times

    run(1)
    return run(_REPEATS[values.device.type])


def main(device: str, address: str, port: str, rank: str, size: str) -> None:
    library = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(library, f"tcp://{address}:{port}", _PATIENCE, int(size), int(rank))
    result = measure(torch.device(device))
    dist.destroy_process_group()
    print(f"\n{json.dumps(result)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
