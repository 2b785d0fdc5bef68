"""Whether what one body of code imports from a package exists in a tree. Read from syntax: nothing runs."""

import ast
from collections.abc import Iterator
from pathlib import Path

from sparkfleet.patches.kinds.shapes import module_level
from sparkfleet.patches.tree.views import Tree


def imported(folder: Path, package: str) -> set[str]:
    """The dotted names that the code under `folder` cannot do without."""
    names: set[str] = set()
    for file in folder.rglob("*.py"):
        nodes = list(_required(ast.parse(file.read_bytes())))
        bound: dict[str, str] = {}
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and not node.level:
                found = {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                found = {alias.asname or alias.name: alias.name for alias in node.names}
            else:
                continue
            names.update(found.values())
            bound |= found
        for node in nodes:
            if isinstance(node, ast.Attribute) and (owner := bound.get(ast.unparse(node.value))):
                names.add(f"{owner}.{node.attr}")
    return {name for name in names if name.partition(".")[0] == package}


def exists(tree: Tree, dotted: str, seen: frozenset[str] = frozenset()) -> bool:
    """A module, or a name in one. What lies inside a class cannot be told from syntax, and counts."""
    if _source(tree, dotted) or tree.has_folder(dotted.replace(".", "/")):
        return True
    module, _, name = dotted.rpartition(".")
    if not module or dotted in seen:
        return False
    path = _source(tree, module)
    if path is None:
        return not tree.has_folder(module.replace(".", "/")) and exists(tree, module, seen | {dotted})
    try:
        nodes = list(module_level(ast.parse(tree.text(path) or "")))
    except SyntaxError:  # newer than this Python
        return name in (tree.text(path) or "")
    return name.startswith("__") or any(_binds(tree, path, node, name, seen | {dotted}) for node in nodes)


def _required(node: ast.AST) -> Iterator[ast.AST]:
    """All nodes but those under a `try` that is ready for a failed import."""
    yield node
    guarded = isinstance(node, ast.Try) and any(
        "ImportError" in text or "ModuleNotFoundError" in text
        for text in (ast.unparse(handler.type) for handler in node.handlers if handler.type)
    )
    if not guarded:
        for child in ast.iter_child_nodes(node):
            yield from _required(child)


def _source(tree: Tree, module: str) -> str | None:
    stem = module.replace(".", "/")
    return next((path for path in (f"{stem}/__init__.py", f"{stem}.py") if tree.read(path)), None)


def _binds(tree: Tree, path: str, node: ast.AST, name: str, seen: frozenset[str]) -> bool:
    if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
        parents = path.split("/")[: -node.level] if node.level else []
        return exists(tree, ".".join([*parents, *filter(None, [node.module]), name]), seen)
    if isinstance(node, ast.alias):
        return (node.asname or node.name.partition(".")[0]) == name
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Store)
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and node.name == name
