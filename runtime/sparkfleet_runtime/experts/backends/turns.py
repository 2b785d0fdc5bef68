"""Calls into exllamav3 run one at a time on a GPU, since its kernels share their locks and our scratch."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
_ends: dict[torch.device, torch.cuda.Event] = {}  # of the last turn
_streams: dict[torch.device, torch.cuda.Stream] = {}  # on which it ran


@contextmanager
def turn(device: torch.device) -> Iterator[None]:
    """The work that is queued inside starts after that of all earlier turns, on any stream or thread."""
    with _lock, torch.cuda.device(device):
        stream = torch.cuda.current_stream()
        if device not in _ends:
            # A graph holds an external event as nodes of its own, so that its replays take turns too.
            _ends[device] = torch.cuda.Event(external=True)  # type: ignore[no-untyped-call]
        elif _are_branches(stream, _streams[device]):
            stream.wait_stream(_streams[device])
        _streams[device] = stream
        _ends[device].wait(stream)
        try:
            yield
        finally:
            _ends[device].record(stream)


def _are_branches(stream: torch.cuda.Stream, other: torch.cuda.Stream) -> bool:
    """Of a graph that is being captured. Events do not order those."""
    if stream == other or not torch.cuda.is_current_stream_capturing():
        return False
    with torch.cuda.stream(other):
        return torch.cuda.is_current_stream_capturing()
