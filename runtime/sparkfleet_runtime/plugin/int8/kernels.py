"""Triton kernels that read Marlin's layout. Triton compiles them for whichever GPU it finds."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparkfleet_runtime.plugin.int8.packing import GROUP, ZERO, Packed

ROUTED_ROWS = 16  # in a block, all of one expert
_ZERO = tl.constexpr(ZERO)
# Enough to keep the memory busy: a block has only 4 KiB on their way at a time.
_WANTED_BLOCKS = 512


class Routing(NamedTuple):
    """(row, expert) pairs in blocks of `ROUTED_ROWS`, as vLLM's `moe_align_block_size` gives them."""

    pairs: Tensor  # a number past the last pair fills a block
    experts: Tensor  # of each block
    length: Tensor  # how much of `pairs` is in use


def widen(packed: Packed) -> Tensor:
    """`packing.widen` in one pass over the matrix, where torch takes four."""
    groups, outputs = packed.scales.shape
    weight = packed.scales.new_empty(outputs, groups * GROUP)
    _widen[groups, outputs // 64](packed.codes, packed.scales, weight, outputs, groups * GROUP)
    return weight


def multiply(x: Tensor, packed: Packed, routing: Routing | None = None, repeats: int = 1) -> Tensor:
    """[rows, inputs] to [rows * repeats, padded outputs].

    With `routing`, `packed` is a stack of experts, and each row of `x` goes to `repeats` of them.
    """
    groups, outputs = packed.scales.shape[-2:]
    rows = len(x) * repeats
    block_rows = ROUTED_ROWS if routing or rows <= 32 else 64
    row_blocks = min(len(routing.experts), rows) if routing else triton.cdiv(rows, block_rows)

    # A narrow matrix is cut along its inputs too. The parts are summed in a fixed order.
    splits = 1
    while row_blocks * (outputs // 64) * splits < _WANTED_BLOCKS and groups % (4 * splits) == 0:
        splits *= 2
    parts = x.new_empty(splits, rows, outputs, dtype=torch.float32 if splits > 1 else x.dtype)
    _multiply[row_blocks, outputs // 64, splits](
        x.contiguous(),
        packed.codes,
        packed.scales,
        parts,
        *(routing or (None, None, None)),
        rows,
        repeats,
        outputs,
        groups,
        groups // splits,
        block_rows,
    )
    return parts.sum(dim=0).to(x.dtype) if splits > 1 else parts[0]


@triton.jit  # type: ignore[untyped-decorator]
def _load_block(
    codes: tl.tensor, scales: tl.tensor, outputs: tl.tensor, group: tl.tensor, first_output: tl.tensor
) -> tl.tensor:
    """[64 outputs, one group of inputs], from four of Marlin's tiles of 1,024 bytes."""
    tile_starts = ((group * 4 + tl.arange(0, 4)) * outputs + first_output) * 16
    code_bytes = codes.to(tl.pointer_type(tl.uint8))
    tiles = tl.load(code_bytes + tile_starts[:, None] + tl.arange(0, 1024)[None, :])
    block = tiles.reshape(4, 8, 4, 8, 2, 2).permute(3, 1, 0, 5, 2, 4).reshape(64, 64)

    within = tl.arange(0, 64)
    scale = tl.load(scales + group * outputs + first_output + within % 8 * 8 + within // 8)
    values = (block.to(tl.float32) - _ZERO) * scale.to(tl.float32)[:, None]
    return values.to(scale.dtype)


@triton.jit  # type: ignore[untyped-decorator]
def _widen(
    codes: tl.tensor, scales: tl.tensor, weight: tl.tensor, outputs: tl.tensor, inputs: tl.tensor
) -> None:
    group = tl.program_id(0)
    first_output = tl.program_id(1) * 64
    within = tl.arange(0, 64)
    starts = (first_output + within) * inputs + group * 64
    block = _load_block(codes, scales, outputs, group, first_output)
    tl.store(weight + starts[:, None] + within[None, :], block)


# Specialised on the rows, it would compile anew in the middle of serving.
@triton.jit(do_not_specialize=["rows", "groups_a_split"])  # type: ignore[untyped-decorator]
def _multiply(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    parts: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    repeats: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    groups_a_split: tl.tensor,
    block_rows: tl.constexpr,
) -> None:
    first_row = tl.program_id(0) * block_rows
    first_output = tl.program_id(1) * 64
    split = tl.program_id(2)
    row = first_row + tl.arange(0, block_rows)
    if pairs is not None:
        if first_row >= tl.load(length):
            return
        row = tl.load(pairs + row)
        expert = tl.load(experts + tl.program_id(0)).to(tl.int64)
        codes += expert * groups * outputs * 16
        scales += expert * groups * outputs
    is_row = (row < rows)[None, :]

    within = tl.arange(0, 64)
    states = x + (row // repeats * groups * 64)[None, :] + within[:, None]
    total = tl.zeros((64, block_rows), tl.float32)
    for group in range(split * groups_a_split, (split + 1) * groups_a_split):
        block = _load_block(codes, scales, outputs, group, first_output)
        total = tl.dot(block, tl.load(states + group * 64, is_row, 0.0), total)
    starts = (split * rows + row).to(tl.int64) * outputs + first_output
    tl.store(parts + starts[None, :] + within[:, None], total.to(parts.dtype.element_ty), is_row)
