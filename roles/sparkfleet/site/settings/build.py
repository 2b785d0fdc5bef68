from pathlib import Path
from typing import Annotated

from sparkfleet.site.settings.fields import PER_HOST, NodePath, Number, Secret, Section


class BuildSettings(Section):
    """Building releases"""

    wheelhouse: Annotated[Secret | None, PER_HOST] = None
    """A folder on the nodes, or a URL, that holds the stack's wheels. Without `sparkfleet_index_url`, no
    index is used."""

    index_url: Annotated[Secret | None, PER_HOST] = None
    """A package index to use in place of the default one."""

    python_mirror: Annotated[Secret | None, PER_HOST] = None
    """A mirror from which uv takes the stack's Python, on a node that lacks it."""

    build_job_gib: Annotated[Number, PER_HOST] = 6
    """GiB of free memory that each parallel compile job needs."""

    cuda_home: Annotated[NodePath, PER_HOST] = Path("/usr/local/cuda")
    """The CUDA toolkit on the nodes."""
