"""Read scattered parts of files into given buffers, and leave nothing in the page cache.

On a Spark the page cache and the GPU share memory, and CUDA counts cached pages as taken.
"""

import mmap
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..artifact import ArtifactError

_PAGE = mmap.PAGESIZE
_MAX_BUFFERS = 1024  # IOV_MAX
_MAX_BYTES = 8 << 20  # so that threads share a long stretch
_CAN_ADVISE = hasattr(os, "posix_fadvise")  # not on macOS


class Piece(NamedTuple):
    file: Path
    offset: int
    target: memoryview  # of bytes


@dataclass
class _Read:
    """One system call."""

    file: Path
    start: int
    stop: int
    buffers: list[memoryview]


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
    discard = memoryview(bytearray(_PAGE))
    for file, offset, target in sorted(pieces, key=lambda piece: (str(piece.file), piece.offset)):
        last = reads[-1] if reads else None
        if (
            last is not None
            and last.file == file
            and 0 <= offset - last.stop < _PAGE
            and offset - last.start < _MAX_BYTES
            and len(last.buffers) + 2 <= _MAX_BUFFERS
        ):
            last.buffers += [discard[: offset - last.stop], target]
            last.stop = offset + len(target)
        else:
            reads.append(_Read(file, offset, offset + len(target), [target]))
    return reads


@contextmanager
def _opened(file: Path) -> Iterator[int]:
    with _named(file), open(file, "rb", buffering=0) as stream:
        if _CAN_ADVISE:  # read-ahead would fetch the other ranks' bytes
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        yield stream.fileno()


def _fill(descriptor: int, read: _Read) -> None:
    position, buffers = read.start, read.buffers
    with _named(read.file):
        while position < read.stop:
            count = os.preadv(descriptor, buffers, position)
            if not count:
                raise ArtifactError(
                    f"{read.file}: ends before byte {read.stop:,}. Download the artifact again."
                )
            position += count
            buffers = _after(buffers, count)
        if _CAN_ADVISE:  # only whole pages are dropped, so round outwards
            start, stop = read.start - read.start % _PAGE, read.stop + -read.stop % _PAGE
            os.posix_fadvise(descriptor, start, stop - start, os.POSIX_FADV_DONTNEED)


def _after(buffers: list[memoryview], count: int) -> list[memoryview]:
    """What a read of `count` bytes leaves to fill."""
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            return [buffer[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []


@contextmanager
def _named(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArtifactError(f"{file}: cannot be read ({error.strerror}). Check it and its disk.") from None
