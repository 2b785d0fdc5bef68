"""The header of a safetensors file. The library is not on bare nodes, and does not tell offsets."""

from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from sparkfleet_runtime.artifact.files import AGAIN, ArtifactError, is_count, opened, parse_object, show

_HEADER_LIMIT = 100_000_000  # the format's own
_LARGEST = 1 << 63
_ITEM_BITS = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 16),
    **dict.fromkeys(("U32", "I32", "F32"), 32),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 64),
}


class Stored(NamedTuple):
    offset: int  # from the start of the file
    length: int
    dtype: str
    shape: tuple[int, ...]


def read_header(root: Path, name: str) -> dict[str, Stored]:
    """The tensors of a shard, which are known to fill the file exactly."""
    with opened(root, name) as (file, size):
        start = 8 + int.from_bytes(file.read(8), "little")
        if size >= 8 and not 8 < start <= 8 + _HEADER_LIMIT:
            raise ArtifactError(f"{name}: not a safetensors file. {AGAIN}")
        if start > size:
            raise ArtifactError(f"{name}: truncated at {size:,} bytes, inside its header. {AGAIN}")
        header = parse_object(file.read(start - 8), f"{name}: its header")
    header.pop("__metadata__", None)
    tensors = {key: _stored(name, key, entry, start) for key, entry in header.items()}
    _check_extent(name, tensors, start, size)
    return tensors


def _stored(name: str, key: str, entry: Any, start: int) -> Stored:
    try:
        length, dtype, shape = _kind(entry["dtype"], *entry["shape"])
        begin, end = entry["data_offsets"]
        sound = type(begin) is type(end) is int and 0 <= begin <= end < _LARGEST
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound:
        raise ArtifactError(f"{name}: the header describes {show(key)} as {show(entry)}. {AGAIN}")
    if length != end - begin:
        raise ArtifactError(
            f"{name}: {show(key)} has {end - begin:,} bytes, "
            f"which does not fit dtype {dtype} and shape {list(shape)}. {AGAIN}"
        )
    return Stored(start + begin, length, dtype, shape)


@lru_cache(maxsize=256, typed=True)  # half a million tensors are of a dozen kinds
def _kind(dtype: str, *shape: int) -> tuple[int, str, tuple[int, ...]]:
    if len(shape) > 8 or not all(is_count(size) and size < _LARGEST for size in shape):
        raise ValueError(shape)
    return prod(shape) * _ITEM_BITS[dtype] // 8, dtype, shape


def _check_extent(name: str, tensors: dict[str, Stored], start: int, size: int) -> None:
    end = start
    for offset, length, _, _ in sorted(tensors.values()):
        if offset != end:
            raise ArtifactError(f"{name}: tensors overlap or leave a gap at byte {end:,}. {AGAIN}")
        end += length
    if size < end:
        raise ArtifactError(f"{name}: truncated, {size:,} of {end:,} bytes. {AGAIN}")
    if size > end:
        raise ArtifactError(f"{name}: {size:,} bytes, but its tensors end at {end:,}. {AGAIN}")
