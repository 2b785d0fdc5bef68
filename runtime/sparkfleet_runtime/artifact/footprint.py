"""The bytes of weights that a rank holds, at each tensor-parallel size."""

from collections.abc import Sequence

from sparkfleet_runtime.artifact.packed import RankExperts
from sparkfleet_runtime.artifact.ranks import TENSOR_SIZES


class Footprint:
    def __init__(self, dense_bytes: int = 0) -> None:
        self.dense_bytes = dense_bytes  # counted as if all of them were shared out evenly
        self._experts = {size: [0] * size for size in TENSOR_SIZES}

    def add_layer(self, slices: Sequence[RankExperts]) -> None:
        """`slices` are all that the layer stores. They may differ in K."""
        stored = [experts.rank_bytes for experts in slices]
        count = len(slices)
        # Each part of a cut expert needs all fp16 scales on the hidden side of its three matrices.
        repeated = len(slices[0]) * 3 * slices[0].hidden_size * 2
        for size, ranks in self._experts.items():
            for rank in range(size):
                first = rank * count // size
                if size <= count:
                    ranks[rank] += sum(stored[first : first + count // size])
                else:
                    ranks[rank] += (stored[first] - repeated) * count // size + repeated

    def rank_bytes(self, size: int) -> int:
        """Of the fullest rank."""
        return max(self._experts[size]) + self.dense_bytes // size
