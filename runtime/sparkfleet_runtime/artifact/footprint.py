"""The bytes of weights that a rank holds, at each tensor-parallel size."""

from sparkfleet_runtime.artifact.packed import RankExperts
from sparkfleet_runtime.artifact.ranks import TENSOR_SIZES


class Footprint:
    def __init__(self, dense_bytes: int = 0) -> None:
        self.dense_bytes = dense_bytes  # counted as if all of them were shared out evenly
        self._experts = {size: [0] * size for size in TENSOR_SIZES}

    def add_layer(self, whole: RankExperts) -> None:
        """`whole` is the layer as a lone rank holds it. Its stored slices may differ in K."""
        slices = [0] * whole.slices
        for index, expert in enumerate(whole):
            for _, trellis, suh, svh in expert:
                slices[index % whole.slices] += trellis.length + suh.length + svh.length
        # Each part of a cut matrix needs all the fp16 scales of the hidden side.
        repeated = len(whole) // whole.slices * 3 * whole.hidden_size * 2
        for size, ranks in self._experts.items():
            for rank in range(size):
                first = rank * whole.slices // size
                if size <= whole.slices:
                    ranks[rank] += sum(slices[first : first + whole.slices // size])
                else:
                    ranks[rank] += (slices[first] - repeated) * whole.slices // size + repeated

    def rank_bytes(self, size: int) -> int:
        """Of the fullest rank."""
        return max(self._experts[size]) + self.dense_bytes // size
