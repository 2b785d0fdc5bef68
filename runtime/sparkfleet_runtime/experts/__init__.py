"""One tensor-parallel rank of one layer's routed EXL3 experts."""

from .layer import TPRankEXL3Experts
from .loading import load_experts
from .packed import PackedExperts
from .trellis import dense_weight

__all__ = ["PackedExperts", "TPRankEXL3Experts", "dense_weight", "load_experts"]
