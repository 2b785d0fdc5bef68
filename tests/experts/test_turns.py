"""Work that shares scratch takes turns, however it is queued."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from sparkfleet_runtime.experts.backends.turns import turn
from tests.experts.devices import CUDA, own_stream

pytestmark = CUDA


def through(scratch, value, guard):
    """Gives `value` back, unless other work has used the scratch meanwhile."""
    with guard(scratch.device):
        scratch.fill_(value)
        torch.cuda._sleep(40_000_000)
        return scratch.clone()


def from_threads(scratch, guard):
    def call(value):
        with own_stream("cuda"):
            return through(scratch, value, guard)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(call, (1, 2)))


def from_two_graphs(scratch, guard):
    graphs, results = [torch.cuda.CUDAGraph() for _ in range(2)], []
    for value, graph in enumerate(graphs, 1):
        with torch.cuda.graph(graph):
            results.append(through(scratch, value, guard))
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    return results


def from_branches_of_a_graph(scratch, guard):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        first = through(scratch, 1, guard)
        with torch.cuda.stream(side):
            second = through(scratch, 2, guard)
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    torch.cuda.synchronize()
    return [first, second]


@pytest.mark.parametrize("queue", [from_threads, from_two_graphs, from_branches_of_a_graph])
def test_turns_do_not_overlap(queue):
    scratch = torch.zeros((), device="cuda")
    assert through(scratch, 3, turn).item() == 3
    assert [result.item() for result in queue(scratch, turn)] == [1, 2]


def test_without_turns_the_scratch_is_spoilt():
    scratch = torch.zeros((), device="cuda")
    assert [result.item() for result in from_branches_of_a_graph(scratch, nullcontext)] != [1, 2]
