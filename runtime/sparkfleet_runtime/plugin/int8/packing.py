"""Rounds a matrix to int8, and lays it out as Marlin reads it. Needs only torch.

Marlin's tiles are 16 inputs by 64 outputs, in the order in which a warp's threads feed the tensor cores.
That order only permutes the bits of an index, so `pack` and `widen` are each one `permute`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 64
ZERO = 128  # the byte that stands for 0
_OUTPUT_MULTIPLE = 128  # with this, Marlin has a block shape for any number of groups


class Packed(NamedTuple):
    codes: Tensor  # int32, [inputs / 16, 4 * padded outputs]
    scales: Tensor  # in the weight's type, [inputs / 64, padded outputs]


def fits(weight: Tensor) -> bool:
    """Marlin reads the scales of a single group in another order, so there must be two."""
    inputs = weight.shape[-1]
    return inputs % GROUP == 0 and inputs > GROUP


def pack(weight: Tensor) -> Packed:
    """Symmetric, and rounded to nearest. `weight` is [outputs, inputs]."""
    padding = -len(weight) % _OUTPUT_MULTIPLE
    padded = torch.nn.functional.pad(weight, (0, 0, 0, padding))
    outputs, inputs = padded.shape
    groups = padded.float().view(outputs, -1, GROUP)

    # Codes are rounded against the scale as it is stored, so that its own rounding costs nothing.
    scales = groups.abs().amax(dim=2) / 127
    scales = scales.clamp(min=torch.finfo(weight.dtype).tiny).to(weight.dtype)
    codes = (groups / scales[..., None]).round().clamp(-128, 127)
    codes = (codes + ZERO).to(torch.uint8)

    tiles = codes.view(outputs // 64, 8, 8, inputs // 16, 2, 4, 2).permute(3, 0, 2, 5, 1, 6, 4)
    scales = scales.view(outputs // 64, 8, 8, -1).permute(3, 0, 2, 1)
    return Packed(
        codes=tiles.reshape(inputs // 16, -1).view(torch.int32),
        scales=scales.reshape(-1, outputs).contiguous(),
    )


def widen(packed: Packed) -> Tensor:
    """The matrix that Marlin multiplies by, [padded outputs, inputs]."""
    groups, outputs = packed.scales.shape
    tiles = packed.codes.view(torch.uint8).view(-1, outputs // 64, 8, 4, 8, 2, 2)
    codes = tiles.permute(1, 4, 2, 0, 6, 3, 5).reshape(outputs, groups, GROUP)
    scales = packed.scales.view(groups, outputs // 64, 8, 8).permute(1, 3, 2, 0).reshape(outputs, groups, 1)
    return ((codes.to(scales.dtype) - ZERO) * scales).view(outputs, -1)
