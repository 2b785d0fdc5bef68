"""The ways in which publishers arrange the same weights."""

from dataclasses import dataclass, field, replace
from typing import Literal

from sparkfleet.synth.model import Tiers


@dataclass(frozen=True)
class Layout:
    # Shares of the experts by K. Of 288, the default makes 112, 112 and 64.
    mix: Tiers = field(default_factory=lambda: {2: 7, 3: 7, 4: 4})
    vocabulary: Literal["tiered", "selective", "unsliced"] = "tiered"  # of quantization_config
    manifest: Literal["q4", "v1", "v2"] | None = "v2"
    bitmap: Literal["both", "expert_k", "lists"] | None = "both"
    parts: int = 2  # shards of a layer; with a bitmap, the K4 experts get another
    index: bool = True
    folders: bool = True  # layers/ and retained/, or all at the root
    sliced: bool = True
    shadows: bool = False  # the tail shards keep superseded K2 copies of the K4 experts
    links: bool = False  # as in the Hugging Face cache


_SELECTIVE = Layout(vocabulary="selective", manifest="v1", bitmap=None)

LAYOUTS = {
    "hybrid": Layout(),
    "shadowed": Layout(bitmap="expert_k", shadows=True),
    "sidecars": Layout(manifest=None, bitmap="lists", index=False, shadows=True),
    "snapshot": Layout(links=True),
    "q4": replace(_SELECTIVE, mix={4: 1}, manifest="q4", parts=4),
    "3.0bpw": replace(_SELECTIVE, mix={3: 1}),
    "tr3-2.0bpw": Layout(mix={2: 1}, bitmap="lists", folders=False),
    "by-projection": replace(_SELECTIVE, mix={(2, 2, 3): 1, (3, 2, 4): 1}),
    "unsliced": Layout(vocabulary="unsliced", manifest=None, bitmap=None, folders=False, sliced=False),
}
