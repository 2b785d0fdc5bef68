"""Refuses a change to compiled code that nothing would compile, though the tree holds its sources."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import ChangeSet
from sparkfleet.patches.tree.repository import Part, is_compiled_source, is_source_tree, part_of, top_folder
from sparkfleet.patches.tree.views import Tree
from sparkfleet_runtime.wording import grouped, some

# Each package takes its kernels from the other one, if that is installed, and then compiles none of them.
_KERNEL_CACHES = {"flashinfer": "flashinfer-jit-cache"}


@dataclass(frozen=True)
class Installation:
    """What a stack does with a tree, which the tree itself cannot tell."""

    built: bool = True  # False for a source with `build = false`.
    packages: tuple[str, ...] = ()  # All the distributions of the release.
    python: str = ""  # The version that will run it, such as 3.12.


NO_STACK = Installation()


def check_effect(tree: Tree, changes: ChangeSet, installation: Installation) -> None:
    by_obstacle = grouped((path, _obstacle(tree, path, installation)) for path in changes)
    for obstacle, paths in by_obstacle.items():
        if obstacle:
            raise Conflict(f"its change to compiled code ({some(paths)}) cannot take effect, as {obstacle}")


def _obstacle(tree: Tree, path: str, installation: Installation) -> str:
    part, package = part_of(path), top_folder(path)
    is_source = is_compiled_source(path) or "/csrc/" in path or part is Part.COMPILED
    if not is_source or part in (Part.UNUSED, Part.TOOL) or path.endswith((".md", ".rst")):
        return ""
    if not installation.built and not (package and "__init__.py" in tree.names(package)):
        return "the source has `build = false`. Take that out, so that it is built with its patches"
    if path.endswith(".py"):
        return ""
    cache = _KERNEL_CACHES.get(package)
    if cache and (cache in installation.packages or tree.has_folder(cache.replace("-", "_"))):
        return f"{cache} has it already compiled. Do without that package"
    if not is_source_tree(tree) and (library := _library(tree, path)):
        return f"{library} has it already compiled. Pin a git source, which is built with its patches"
    return ""


def _library(tree: Tree, path: str) -> str:
    """The extension that was built from this source, as far as names tell."""
    source = PurePosixPath(path)
    # An extension is called after its one source, or after its folder as exllamav3_ext is.
    places = [(source.parent, re.escape(source.stem))]
    for folder in source.parents[:-1]:
        # A csrc/ is the source of whichever extension lies beside it.
        places.append((folder.parent, r"\w+" if folder.name == "csrc" else re.escape(folder.name)))
        places.append((PurePosixPath(), re.escape(folder.name)))
    for folder, stem in places:
        for name in sorted(tree.names("/".join(folder.parts))):
            if re.fullmatch(rf"{stem}(\.[\w-]+)?\.so", name):
                return str(folder / name)
    return ""
