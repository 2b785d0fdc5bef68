"""How long the GPU works, without the gaps in which it waits for the host's Python."""

import torch
from torch.profiler import ProfilerActivity, profile


def busy_ms(work):
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    events = profiler.profiler.kineto_results.events()
    spans = [(event.start_ns(), event.end_ns()) for event in events if event.device_type().name == "CUDA"]
    # Kernels on different streams overlap.
    busy = reached = 0
    for begin, end in sorted(spans):
        busy += max(0, end - max(begin, reached))
        reached = max(reached, end)
    return busy / 1e6
