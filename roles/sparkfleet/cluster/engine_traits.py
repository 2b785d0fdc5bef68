"""What a stack's vLLM has, of the things that differ between releases and that a launch depends on."""

import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.version import Version

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.packages.archives import fetch, origin_of
from sparkfleet.packages.index import Origin
from sparkfleet.site import engine_flags
from sparkfleet.site.stack import Stack


@dataclass(frozen=True)
class Trait:
    file: str
    text: str  # that the file holds if vLLM has the trait
    since: str  # the first release that is known to have it

    def is_in(self, source: Path) -> bool:
        """`source` is a wheel or a checkout."""
        root = source if source.is_dir() else zipfile.Path(source)
        file = root / self.file
        return file.is_file() and self.text.encode() in file.read_bytes()


AUTOTUNE_FLAG = Trait("vllm/engine/arg_utils.py", '"--enable-flashinfer-autotune"', since="0.21.0")
SHARD_Q = Trait("vllm/config/attention.py", " sparse_mla_shard_q: ", since="0.34.0")
GLM_MEDIA_NEED_RUST = Trait(
    "vllm/models/glm5next/common/multimodal.py", "if not envs.VLLM_USE_RUST_FRONTEND:", since="0.35.0"
)


def has(cluster: Cluster, trait: Trait) -> bool:
    """Releases up to the bundled one are known without a download. A fork or a later one is read."""
    source = cluster.stack.sources.get("vllm")
    if not source:
        return False
    if source.version and not source.distribution:
        version = Version(source.version)
        if version <= Version(engine_flags.known().version):
            return version >= Version(trait.since)
    return trait.is_in(_fetched(cluster.stack, origin_of(cluster.settings)))


@cache
def _fetched(stack: Stack, origin: Origin) -> Path:
    """Several roles ask in one deploy, and each fetch checks every file's hash."""
    return fetch(stack, "vllm", origin)
