"""How a call is cut into blocks. Tuned on an H100, in terms of the number of SMs."""

from typing import NamedTuple

BLOCK = 128  # entries that one Hadamard transform mixes
MAX_SLOTS = 4096 * 8  # (token, expert) pairs in one pass
PRODUCT_ENTRIES = 64 << 20  # of fp16 scratch, for what a multiplication writes
WARP_SLOTS = 32  # so few need no routing kernel


class Shape(NamedTuple):
    """A block of cuda/project.cu, which is compiled once for each."""

    warps: int
    tiles: int  # of 16 columns, for each warp
    groups: int  # of 8 rows, at most
    blocks: int  # that an SM should hold, which bounds their registers

    @property
    def symbol(self) -> str:
        return "launch_project_" + "_".join(map(str, self))

    @property
    def columns(self) -> int:
        return 16 * self.tiles * self.warps


NARROW, MEDIUM, WIDE = SHAPES = Shape(8, 4, 1, 2), Shape(8, 4, 4, 2), Shape(8, 4, 8, 1)


class Product(NamedTuple):
    shape: Shape
    splits: int  # of the inputs, among blocks
    columns: int  # in one launch


class Plan(NamedTuple):
    routed: bool
    gate_up: Product
    down: Product
    late: int = 0


def pass_slots(width: int) -> int:
    """The most slots whose products fit the scratch."""
    return min(MAX_SLOTS, PRODUCT_ENTRIES // (2 * width))


def batch_count(slots: int, experts: int, groups: int) -> int:
    """The most batches that any routing can need."""
    hit = min(slots, experts)
    return hit + (slots - hit) // (8 * groups)


def plan(slots: int, experts: int, hidden: int, width: int, processors: int) -> Plan:
    shape = NARROW if slots <= 2 * experts else MEDIUM if slots <= 20 * experts else WIDE
    blocks = 2 * batch_count(slots, experts, shape.groups)
    splits = max(1, min(hidden // BLOCK, 8 * processors // blocks, 16))
    splits = -(-(hidden // BLOCK) // -(-(hidden // BLOCK) // splits))
    columns = min(hidden, PRODUCT_ENTRIES // slots // 512 * 512)
    return Plan(slots > WARP_SLOTS, Product(shape, splits, width), Product(shape, 1, columns))
