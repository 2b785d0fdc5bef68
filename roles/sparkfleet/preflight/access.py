"""The paths in the settings that a rank reads, as the service user."""

from sparkfleet.release.plan import Problem
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.layout import USER
from sparkfleet_runtime.node.system import access


def problems(node: Node, device: str) -> list[Problem]:
    settings = node.settings
    paths = {"root": settings.root}
    if device == "cuda":
        # Ranks compile kernels as they start.
        paths["cuda_home"] = settings.cuda_home / "bin/nvcc"
        if settings.nccl_library:
            paths["nccl_library"] = settings.nccl_library
    obstacles = node.call(access.obstacles, [str(path) for path in paths.values()])
    found = []
    for name, obstacle in zip(paths, obstacles, strict=True):
        if obstacle:
            setting = f"sparkfleet_{name}, {getattr(settings, name)}"
            found.append(Problem(node, "access", f"the user {USER} cannot read {setting}: {obstacle}."))
    return found
