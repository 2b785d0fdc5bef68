"""Writes safetensors files one tensor at a time, so that a layer of the real size needs little memory."""

import hashlib
import json
from collections.abc import Callable, Iterable
from itertools import chain
from math import prod
from pathlib import Path
from typing import NamedTuple

# In the order in which the safetensors library stores them, so that reads are as scattered as in a release.
_ITEM_BYTES = {"F32": 4, "I32": 4, "BF16": 2, "F16": 2, "I16": 2}


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: Callable[[], bytes]

    @property
    def length(self) -> int:
        return prod(self.shape) * _ITEM_BYTES[self.dtype]


def encode_header(tensors: list[Tensor]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        begin, end = end, end + tensor.length
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_shard(path: Path, tensors: Iterable[Tensor]) -> str:
    """Returns the file's sha256."""
    dtypes = list(_ITEM_BYTES)
    ordered = sorted(tensors, key=lambda tensor: (dtypes.index(tensor.dtype), tensor.name))
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for data in chain([encode_header(ordered)], (tensor.data() for tensor in ordered)):
            file.write(data)
            digest.update(data)
    return digest.hexdigest()
