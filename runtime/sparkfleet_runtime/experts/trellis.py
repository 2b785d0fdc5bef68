"""Decode EXL3 matrices (mcg codebook) in plain torch.

A matrix is stored as 16x16 tiles. A tile is a ring of 256 K bits, held in 32-bit words with the
most significant bit first. Position p of the tile is named by the 16 bits that end with its own K,
and the codebook turns that state into a weight.
"""

from functools import cache

import torch
from torch import Tensor

TILE = 16
HADAMARD = 128
MCG = 0xCBAC1FED
_CPU = torch.device("cpu")


def decode(trellis: Tensor) -> Tensor:
    """The inner matrix, before rotations and scales: int16 [in/16, out/16, 16K] -> fp16 [in, out]."""
    rows, columns, length = trellis.shape
    word, shift = _windows(length // TILE, trellis.device)
    words = trellis.contiguous().view(torch.int32).flatten(0, 1).long() & 0xFFFFFFFF  # [tiles, 8K]
    # A state may begin in the word before its own, so each word gets that one as its high half.
    pairs = words.roll(1, dims=1) << 32 | words
    states = pairs.gather(1, word.expand(len(pairs), -1)).bitwise_right_shift_(shift).bitwise_and_(0xFFFF)
    tiles = _codebook(trellis.device).take(states).view(rows, columns, TILE, TILE)
    return tiles.transpose(1, 2).reshape(rows * TILE, columns * TILE)


def dense_weight(trellis: Tensor, suh: Tensor, svh: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """One projection as W [in, out], with y = x @ W. `nn.Linear` holds its transpose."""
    inner = decode(trellis).to(dtype)
    inputs, outputs = inner.shape
    hadamard = _hadamard(inner.device, dtype)
    rotated = hadamard @ inner.view(-1, HADAMARD, outputs)
    rotated = rotated.view(-1, HADAMARD) @ hadamard
    return rotated.view(inputs, outputs).mul_(suh[:, None].to(dtype)).mul_(svh.to(dtype))


@cache
def _codebook(device: torch.device) -> Tensor:
    """fp16 [65536]: each state is hashed into two fp16 numbers, which are added."""
    hashed = (torch.arange(1 << 16, device=_CPU) * MCG & 0x8FFF8FFF) ^ 0x3B603B60
    halves = hashed.to(torch.int32).view(torch.float16).view(-1, 2)
    return (halves[:, 0] + halves[:, 1]).to(device)


@cache
def _windows(k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For a tile's elements in row-major order: the word where the state ends, and the bits after it."""
    element = torch.arange(TILE * TILE, device=_CPU)
    row, column = element // TILE, element % TILE
    # Positions follow the register layout of a tensor-core operand.
    position = column % 8 * 32 + row % 8 // 2 * 8 + column // 8 * 4 + row // 8 * 2 + row % 2
    last_bit = (position + 1) * k - 1
    return (last_bit // 32).to(device), (31 - last_bit % 32).to(device)


@cache
def _hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Sylvester's 128x128 matrix, scaled to be its own inverse."""
    matrix = step = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64, device=_CPU)
    while len(matrix) < HADAMARD:
        matrix = torch.kron(matrix, step)
    return matrix.mul(HADAMARD**-0.5).to(device, dtype)
