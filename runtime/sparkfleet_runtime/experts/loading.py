"""From where an artifact keeps one rank's experts to the packed form."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import torch
from torch import Tensor

from ..artifact import ArtifactError, Expert, RankExperts, Span
from .packed import PackedExperts
from .reading import Piece, read_pieces

BATCH_BYTES = 32 << 20
BATCHES = 3  # under way at once, so that the disk never waits; both bound the host memory in use
THREADS = 16  # an SSD needs several requests in flight


def load_experts(source: RankExperts, device: torch.device | str = "cpu") -> PackedExperts:
    """Load one of the slices that `open_artifact(root).experts(layer, rank, size)` found."""
    k = [(expert.gate.k, expert.up.k, expert.down.k) for expert in source]
    packed = PackedExperts.empty(source.hidden_size, source.width, k, device)
    on_cpu = packed.device.type == "cpu"
    with ThreadPoolExecutor(THREADS) as pool, ThreadPoolExecutor(BATCHES) as readers:
        under_way: deque[tuple[Future[None], PackedExperts, PackedExperts]] = deque()
        for start, stop in _batches(source):
            if len(under_way) == BATCHES:
                _finish(*under_way.popleft())
            target = packed.select(start, stop)
            staged = target if on_cpu else PackedExperts.empty(packed.hidden, packed.width, target.k, "cpu")
            under_way.append(
                (readers.submit(_read, source.experts[start:stop], staged, pool), staged, target)
            )
        for batch in under_way:
            _finish(*batch)
    _refuse_broken_scales(source, packed)
    return packed


def _refuse_broken_scales(source: RankExperts, packed: PackedExperts) -> None:
    """Any bits are a valid trellis, so only a scale can be NaN or infinite."""
    for expert, projection, entry in packed.scales.isfinite().logical_not().nonzero()[:1].tolist():
        field = "suh" if entry < packed.features(projection)[0] else "svh"
        file = getattr(source[expert][projection], field).file
        raise ArtifactError(
            f"{file}: {Expert._fields[projection]}_proj.{field} of layer {source.layer}, expert {expert} "
            "holds NaN or infinity. Download the artifact again; if that does not help, it was made wrongly."
        )


def _finish(reading: Future[None], staged: PackedExperts, target: PackedExperts) -> None:
    """On the caller's thread, and so on its CUDA stream."""
    reading.result()
    if staged is not target:
        target.trellis.copy_(staged.trellis)
        target.scales.copy_(staged.scales)


def _batches(source: RankExperts) -> Iterator[tuple[int, int]]:
    largest = max(sum(projection.trellis.length for projection in expert) for expert in source)
    step = max(1, BATCH_BYTES // largest)
    return ((start, min(start + step, len(source))) for start in range(0, len(source), step))


@torch.inference_mode()  # the mode is the thread's own, and the caller may have made `into` under it
def _read(experts: Sequence[Expert], into: PackedExperts, pool: Executor) -> None:
    pieces, cuts = [], []
    for span, target in _destinations(experts, into):
        offset = span.offset
        if span.cut is not None and span.cut.axis == 0:
            offset, _ = next(span.runs())
        elif span.cut is not None:
            # The ranks' columns alternate every page or so: one large read beats hundreds of small ones.
            axis, start, stop = span.cut
            whole = target.new_empty(span.shape)
            cuts.append((target, whole.narrow(axis, start, stop - start)))
            target = whole
        pieces.append(Piece(span.file, offset, target.view(-1).view(torch.uint8).numpy()))
    read_pieces(pieces, pool)
    for target, part in cuts:
        target.copy_(part)


def _destinations(experts: Sequence[Expert], into: PackedExperts) -> Iterator[tuple[Span, Tensor]]:
    for index, expert in enumerate(experts):
        for projection, stored in enumerate(expert):
            spans = (stored.trellis, stored.suh, stored.svh)
            yield from zip(spans, into.projection(index, projection), strict=True)
