"""Read scattered parts of files into given buffers, and leave nothing in the page cache.

On a Spark the page cache and the GPU share memory, and CUDA counts cached pages as taken.
"""

import errno
import mmap
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..artifact import ArtifactError

_PAGE = mmap.PAGESIZE  # direct reads need their offset, length and address aligned
_MAX_BYTES = 4 << 20  # so that threads share a long stretch
_DIRECT = getattr(os, "O_DIRECT", 0)  # neither is on macOS
_CAN_ADVISE = hasattr(os, "posix_fadvise")

_thread = threading.local()


class Piece(NamedTuple):
    file: Path
    offset: int
    target: NDArray[np.uint8]  # flat


@dataclass
class _Read:
    """One system call."""

    file: Path
    start: int  # at a page boundary
    stop: int
    pieces: list[Piece]


def read_pieces(pieces: Iterable[Piece], pool: Executor) -> None:
    reads = _coalesce(pieces)
    with ExitStack() as stack:
        files = {file: stack.enter_context(_opened(file)) for file in {read.file for read in reads}}
        futures = [pool.submit(_fill, files[read.file], read) for read in reads]
        # Every read ends before its file is closed, also when one fails.
        failures = [future.exception() for future in futures]
    for failure in filter(None, failures):
        raise failure


def _coalesce(pieces: Iterable[Piece]) -> list[_Read]:
    """Join pieces less than a page apart: the disk delivers such a gap anyway."""
    reads: list[_Read] = []
    for piece in sorted(pieces, key=lambda piece: (str(piece.file), piece.offset)):
        file, offset, stop = piece.file, piece.offset, piece.offset + len(piece.target)
        last = reads[-1] if reads else None
        if last and last.file == file and 0 <= offset - last.stop < _PAGE and stop - last.start <= _MAX_BYTES:
            last.pieces.append(piece)
            last.stop = stop
        else:
            reads.append(_Read(file, offset - offset % _PAGE, stop, [piece]))
    return reads


@contextmanager
def _opened(file: Path) -> Iterator[int]:
    with _named(file):
        try:  # bypassing the cache also takes a fraction of the CPU time
            descriptor = os.open(file, os.O_RDONLY | _DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:  # a file system without direct reads
                raise
            descriptor = os.open(file, os.O_RDONLY)
    try:
        if _CAN_ADVISE:  # read-ahead would fetch the other ranks' bytes
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        yield descriptor
    finally:
        os.close(descriptor)


def _fill(descriptor: int, read: _Read) -> None:
    needed, done = read.stop - read.start, 0
    buffer = _aligned(needed + -needed % _PAGE)
    with _named(read.file):
        while done < needed:
            resume = done - done % _PAGE
            reached = resume + os.preadv(descriptor, [buffer[resume:].data], read.start + resume)
            if reached <= done:
                raise ArtifactError(
                    f"{read.file}: ends before byte {read.stop:,}. Download the artifact again."
                )
            done = reached
        if _CAN_ADVISE:  # for reads that went through the cache after all
            os.posix_fadvise(descriptor, read.start, len(buffer), os.POSIX_FADV_DONTNEED)
    for _, offset, target in read.pieces:
        target[:] = buffer[offset - read.start :][: len(target)]  # numpy copies without the GIL


def _aligned(size: int) -> NDArray[np.uint8]:
    """This thread's buffer, which starts on a page and ends with the thread."""
    if len(getattr(_thread, "buffer", b"")) < size:
        _thread.buffer = mmap.mmap(-1, max(size, _MAX_BYTES), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(_thread.buffer, np.uint8, size)


@contextmanager
def _named(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArtifactError(f"{file}: cannot be read ({error.strerror}). Check it and its disk.") from None
