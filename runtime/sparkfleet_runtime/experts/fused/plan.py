"""How a call is cut into kernels and blocks. The defaults were measured on an H100."""

import math
from typing import NamedTuple

BLOCK = 128  # entries that one Hadamard transform mixes
MAX_SLOTS = 4096 * 8  # (token, expert) pairs in one run of the kernels
MAX_WIDTH = 32 * BLOCK  # a block of cuda/activate.cu has a warp for each Hadamard block
PRODUCT_ENTRIES = 64 << 20  # of fp16 scratch, for what a multiplication writes
_UNSPLIT_ENTRIES = 2 * PRODUCT_ENTRIES  # so that a lone rank's whole experts take a prefill chunk in one run
WARP_SLOTS = 32  # so few need no routing kernel
_FEW_SLOTS = 16
# For some 24 MiB of L2 cache: that of a GB10, and half of an H100's, which holds most lines twice.
_REUSE_BYTES = 52 << 20  # a row of states is worth keeping while so many bytes of rows are read
_WARM_BYTES = 5 << 20  # of down's input, that can stay beside the sums from one launch to the next


class Shape(NamedTuple):
    """A block of cuda/project.cu, which is compiled once for each."""

    down: bool  # or else gate and up
    direct: bool  # finishes its products on the chip, so that they never reach DRAM
    groups: int  # of 8 rows, at most
    warps: int
    tiles: int  # of 16 columns, for each warp
    blocks: int  # that an SM should hold, which bounds their registers

    @property
    def symbol(self) -> str:
        return "launch_project" + "".join(f"_{size:d}" for size in self)


class Gear(NamedTuple):
    """One way to run a call."""

    gate_up: Shape
    down: Shape
    splits: int  # of the inputs of gate and up, at most; 1 for direct shapes
    passes: int = 1  # over further columns, by each block of down; 1 below 8 groups
    sums_mib: int = 0  # of the L2 cache, which the sums of a direct down may fill
    together: int = 1  # blocks of a direct down that start at once, at most


class Band(NamedTuple):
    """The calls that bring the average expert up to this many rows."""

    rows: float
    gears: tuple[Gear, ...]  # the default, then those that a node's check tries against it


def _gear(groups: int, gate_up: tuple[int, ...], down: tuple[int, ...], splits: int, passes: int = 1) -> Gear:
    """Shapes are given as (warps, tiles, blocks)."""
    return Gear(Shape(False, False, groups, *gate_up), Shape(True, False, groups, *down), splits, passes)


def _direct(groups: int, down: tuple[int, ...], passes: int, together: int = 1, sums_mib: int = 16) -> Gear:
    gate_up = Shape(False, True, groups, warps=8, tiles=2, blocks=16 // groups)
    return Gear(gate_up, Shape(True, True, groups, *down), 1, passes, sums_mib, together)


# The first band is for a token or two. A chip with fewer SMs is filled by fewer splits.
BANDS = (
    Band(0, tuple(_gear(1, (4, 4, 4), (4, 2, 6), splits) for splits in (8, 4, 2))),
    Band(1, tuple(_gear(2, (4, 4, 4), (4, 4, 4), splits) for splits in (8, 4, 2))),
    Band(2, tuple(_gear(2, (4, 4, 4), (4, 4, 4), splits) for splits in (4, 2, 1))),
    Band(
        8,
        (
            _gear(4, (4, 4, 3), (4, 4, 3), 4),
            _gear(4, (4, 4, 3), (4, 4, 3), 1),
            _gear(4, (8, 2, 2), (4, 4, 3), 1),
        ),
    ),
    Band(
        16, (_gear(4, (8, 2, 2), (4, 4, 3), 1), _gear(4, (4, 4, 3), (4, 4, 3), 1), _direct(8, (8, 2, 2), 2))
    ),
    Band(
        64,
        (
            _gear(8, (8, 2, 2), (8, 2, 2), 2, 2),
            _gear(8, (8, 2, 2), (8, 2, 2), 1, 2),
            _direct(8, (8, 2, 2), 2),
        ),
    ),
    Band(100, (_direct(16, (4, 2, 2), 2), _direct(16, (8, 2, 1), 1), _direct(16, (8, 2, 1), 2))),
    Band(
        math.inf, (_direct(16, (4, 2, 2), 1, 2), _direct(16, (8, 2, 1), 1, 2), _direct(16, (8, 2, 1), 2, 2))
    ),
)
SHAPES = tuple(dict.fromkeys(shape for band in BANDS for gear in band.gears for shape in gear[:2]))


class Sizes(NamedTuple):
    """Of one run of the kernels."""

    tokens: int
    top_k: int
    experts: int
    hidden: int
    width: int

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k


class Plan(NamedTuple):
    gear: Gear
    routed: bool
    batch_count: int  # the most that any routing can need
    splits: int
    split_stages: int  # Hadamard blocks in each split but the last
    columns: int  # of down, in one launch
    reuse_batches: int  # these two as in cuda/call.cuh
    warm_batches: int


def most_slots(width: int) -> int:
    """In one run, which bounds the scratch."""
    return min(MAX_SLOTS, _UNSPLIT_ENTRIES // (2 * width))


def band_of(slots: int, experts: int) -> int:
    """An index into BANDS."""
    return next(i for i, band in enumerate(BANDS) if slots <= max(_FEW_SLOTS, band.rows * experts))


def plan(gear: Gear, sizes: Sizes) -> Plan:
    slots, stages, most_rows = sizes.slots, sizes.hidden // BLOCK, 8 * gear.down.groups
    routed = slots > WARP_SLOTS or gear.down.direct
    hit = min(slots, sizes.experts)
    rows = min(math.ceil(slots / hit), most_rows)  # of a typical batch
    fitting_splits = max(1, PRODUCT_ENTRIES // (2 * slots * sizes.width))
    split_stages = math.ceil(stages / min(gear.splits, fitting_splits))
    return Plan(
        gear,
        routed,
        batch_count=hit + (slots - hit) // most_rows if routed else slots,
        splits=math.ceil(stages / split_stages),
        split_stages=split_stages,
        columns=_columns(gear, sizes),
        reuse_batches=_REUSE_BYTES // (2 * sizes.hidden * rows),
        warm_batches=_WARM_BYTES // (2 * sizes.width * rows),
    )


def _columns(gear: Gear, sizes: Sizes) -> int:
    """The fewest launches of down whose results fit, of about equal size."""
    if gear.down.direct:
        unit = 2 * BLOCK
        fitting = (gear.sums_mib << 20) // (4 * sizes.tokens * unit)
    else:
        unit = BLOCK
        fitting = PRODUCT_ENTRIES // (sizes.slots * unit)
    units = math.ceil(sizes.hidden / unit)
    launches = math.ceil(units / max(fitting, 1))
    return min(unit * math.ceil(units / launches), sizes.hidden)


def scratch_bytes(chosen: Plan, sizes: Sizes) -> dict[str, int]:
    """By the field of cuda/call.cuh that points to it."""
    slots, width = sizes.slots, sizes.width
    common = {
        "batches": 16 * chosen.batch_count,
        "order": 2 * slots,
        "shares": 8 * slots,
        "inner": 2 * slots * width,
    }
    if chosen.gear.down.direct:
        sums = sizes.tokens * chosen.columns
        return common | {"sizes": 4 * slots * width // BLOCK, "sums": 4 * sums, "places": 4 * sizes.experts}
    products = slots * chosen.splits * 2 * width
    return common | {"factors": 4 * products // BLOCK, "products": 2 * max(products, slots * chosen.columns)}
