"""Among how many tensor-parallel ranks a layer's experts can be shared out."""

from sparkfleet_runtime.wording import either

HADAMARD = 128  # EXL3 rotates runs of this many entries, so both sides of a matrix are multiples of it
STORED_SLICES = 4  # of each expert, in a rank-sliced artifact
TENSOR_SIZES = (1, 2, 4, 8)
DEFAULT_TENSOR_SIZE = 4


def tensor_sizes(width: int) -> list[int]:
    """A matrix can be cut between any two Hadamard runs. So can a stored slice, which is a matrix too."""
    return [size for size in TENSOR_SIZES if width % (size * HADAMARD) == 0]


def slice_widths(width: int, size: int) -> list[int]:
    """The widths that a rank may run: the cut of an unsliced artifact, then any other of a sliced one."""
    cut = width // size
    stored = width // STORED_SLICES
    return [cut, stored] if stored < cut else [cut]


def size_problem(width: int, size: int) -> str | None:
    """Why experts of this whole width cannot be served by `size` ranks, if they cannot."""
    allowed = tensor_sizes(width)
    if size in allowed:
        return None
    return (
        f"EXL3 experts of width {width:,} cannot be cut for {size} ranks: each rank needs an equal number "
        f"of whole blocks of {HADAMARD}. Use a tensor-parallel size of {either(allowed)}."
    )
