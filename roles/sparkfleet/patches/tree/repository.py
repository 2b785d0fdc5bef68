"""What the paths of a Python project's repository are for, and whether a tree is such a repository."""

import re
from enum import Enum, auto

from sparkfleet.patches.tree.views import Subtree, Tree


class Part(Enum):
    UNUSED = auto()  # Neither the build nor the installed package uses it.
    TOOL = auto()  # The installed package does not use it, but the build may.
    BUILD = auto()  # It says how the package is built, and what it requires.
    COMPILED = auto()  # The build compiles it, or it says how.
    CODE = auto()  # Anything else, which the installed package may need.


_FOLDERS = {
    Part.UNUSED: r"tests?|docs?|examples?|benchmarks?|notebooks|tutorials|ci|docker|\.(?!cargo$)\w.*",
    Part.TOOL: r"tools|scripts|evals?",
    Part.BUILD: r"requirements",
    Part.COMPILED: r"csrc|cmake|rust|\.cargo",
}
_TOP_FILES = {
    Part.BUILD: r"setup\.(py|cfg)|pyproject\.toml|MANIFEST\.in|requirements.*\.(txt|in)",
    Part.COMPILED: r"CMakeLists\.txt|meson\.build|Cargo\.(toml|lock)|\.gitmodules",
    Part.UNUSED: r".*\.(md|rst)|(README|LICENSE|NOTICE|CHANGELOG|AUTHORS|CODEOWNERS|DCO)([.-](?!py$).*)?"
    r"|Dockerfile.*|(mkdocs|codecov)\.ya?ml|(tox|pytest|mypy)\.ini|conftest\.py|test_.*\.py|\.\w.*",
}
_DEVELOPERS_REQUIREMENTS = re.compile(r"requirements\b(.*[\W_])?(tests?|dev|docs?|lint|ci)[\W_].*")
_COMPILED_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".inl", ".hip", ".pyx", ".rs")
_PROJECT_FILES = {"pyproject.toml", "setup.py", "CMakeLists.txt", "PKG-INFO"}


def top_folder(path: str) -> str:
    """Returns the path's first folder, or "" for a file at the top."""
    return path.partition("/")[0] if "/" in path else ""


def part_of(path: str) -> Part:
    if _DEVELOPERS_REQUIREMENTS.fullmatch(path):
        return Part.UNUSED
    folder = top_folder(path)
    for part, pattern in (_FOLDERS if folder else _TOP_FILES).items():
        if re.fullmatch(pattern, folder or path):
            return part
    return Part.CODE


def is_compiled_source(path: str) -> bool:
    return path.endswith(_COMPILED_SUFFIXES)


def is_package(tree: Tree) -> bool:
    """Whether the tree's top is inside a package, where a folder called tools/ or benchmarks/ is code."""
    if is_source_tree(tree):
        return False
    if isinstance(tree, Subtree):
        top = tree.folder.partition("/")[0]
        if "__init__.py" in tree.base.names(top) or part_of(f"{top}/") is Part.COMPILED:
            return True
    return "__init__.py" in tree.names()


def is_source_tree(tree: Tree) -> bool:
    """A checkout or an sdist. A wheel or a site-packages may hold a stray setup.py, and is neither."""
    names = tree.names()
    if any(name.endswith(".dist-info") for name in names):
        return False
    return not names.isdisjoint(_PROJECT_FILES) or tree.has_folder(".git")


def is_checkout(tree: Tree) -> bool:
    """Whether it has every file of the repository, which an sdist need not."""
    return is_source_tree(tree) and "PKG-INFO" not in tree.names()
