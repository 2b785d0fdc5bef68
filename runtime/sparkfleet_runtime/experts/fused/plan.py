"""How a call is cut into kernels and blocks. The choices were measured on an H100."""

import math
from typing import NamedTuple

BLOCK = 128  # entries that one Hadamard transform mixes
MAX_SLOTS = 4096 * 8  # (token, expert) pairs in one run of the kernels
PRODUCT_ENTRIES = 64 << 20  # of fp16 scratch, for what a multiplication writes
WARP_SLOTS = 32  # so few need no routing kernel
_FEW_SLOTS = 16


class Shape(NamedTuple):
    """A block of cuda/project.cu, which is compiled once for each."""

    down: bool  # or else gate and up
    warps: int
    tiles: int  # of 16 columns, for each warp
    groups: int  # of 8 rows, at most
    blocks: int  # that an SM should hold, which bounds their registers

    @property
    def symbol(self) -> str:
        return "launch_project" + "".join(f"_{size:d}" for size in self)


class Gear(NamedTuple):
    rows: float  # serves up to this many for the average expert
    gate_up: Shape
    down: Shape
    splits: int  # of the inputs of gate and up, at most
    passes: int  # over further columns, by each block of down; 1 below 8 groups


def _gear(
    rows: float, groups: int, gate_up: tuple[int, ...], down: tuple[int, ...], splits: int, passes: int = 1
) -> Gear:
    first, second = (Shape(bool(i), w, t, groups, b) for i, (w, t, b) in enumerate((gate_up, down)))
    return Gear(rows, first, second, splits, passes)


# Shapes as (warps, tiles, blocks). The first gear is for a token or two.
GEARS = (
    _gear(0, groups=1, gate_up=(4, 4, 4), down=(4, 2, 6), splits=8),
    _gear(1, groups=2, gate_up=(4, 4, 4), down=(4, 4, 4), splits=8),
    _gear(2, groups=2, gate_up=(4, 4, 4), down=(4, 4, 4), splits=4),
    _gear(8, groups=4, gate_up=(4, 4, 3), down=(4, 4, 3), splits=4),
    _gear(16, groups=4, gate_up=(8, 2, 2), down=(4, 4, 3), splits=1),
    _gear(64, groups=8, gate_up=(8, 2, 2), down=(8, 2, 2), splits=2, passes=2),
    _gear(math.inf, groups=16, gate_up=(8, 2, 1), down=(8, 2, 1), splits=1, passes=4),
)
SHAPES = tuple(dict.fromkeys(shape for gear in GEARS for shape in (gear.gate_up, gear.down)))


class Plan(NamedTuple):
    gear: Gear
    routed: bool
    batch_count: int  # the most that any routing can need
    splits: int
    split_stages: int  # Hadamard blocks in each split but the last
    columns: int  # of down, in one launch


def most_slots(width: int) -> int:
    """That the scratch holds."""
    return min(MAX_SLOTS, PRODUCT_ENTRIES // (2 * width))


def plan(slots: int, experts: int, hidden: int, width: int) -> Plan:
    gear = next(g for g in GEARS if slots <= max(_FEW_SLOTS, g.rows * experts))
    routed, hit = slots > WARP_SLOTS, min(slots, experts)
    batch_count = hit + (slots - hit) // (8 * gear.down.groups) if routed else slots
    stages = hidden // BLOCK
    split_stages = math.ceil(stages / min(gear.splits, PRODUCT_ENTRIES // (2 * slots * width)))
    launches = math.ceil(stages / (PRODUCT_ENTRIES // (slots * BLOCK)))
    columns = BLOCK * math.ceil(stages / launches)
    return Plan(gear, routed, batch_count, math.ceil(stages / split_stages), split_stages, columns)
