"""For bundled patches: recognise Python code by its syntax tree, and edit only the text that must change."""

import ast
import re
import textwrap
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TypeVar

from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File, unix_lines
from sparkfleet.patches.tree.views import Tree

Node = TypeVar("Node", bound=ast.AST)
Placed = ast.stmt | ast.expr | ast.alias | ast.keyword


def sha256(tree: Tree, path: str) -> str | None:
    file = tree.read(path)
    return file.sha256 if file else None


def module_level(node: ast.AST) -> Iterator[ast.AST]:
    """In source order, the nodes that run in the module's own scope, also under `if` and `try`."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
            yield from module_level(child)


def assignments(nodes: Iterable[ast.AST], name: str) -> list[ast.Assign | ast.AnnAssign]:
    """Finds the statements that give `name` a value. A bare annotation is not one."""
    return [
        node
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        if name in map(ast.unparse, node.targets if isinstance(node, ast.Assign) else [node.target])
    ]


def _canonical(node: ast.AST) -> str:
    return "\n".join(filter(None, map(str.strip, ast.unparse(node).splitlines())))


class Source:
    """A Python file. Edits refer to the syntax tree as it was read, and take effect in `edited`."""

    def __init__(self, tree: Tree, path: str) -> None:
        file = tree.read(path)
        if file is None:
            raise Conflict(f"{path} is missing")
        self.path, self._mode = path, file.mode
        content = unix_lines(file.content)
        self._content = content.removeprefix(b"\xef\xbb\xbf")
        self._bom = content[: len(content) - len(self._content)]
        try:
            self.module = ast.parse(self._content)
        except (SyntaxError, ValueError) as error:
            raise Conflict(f"{path} does not parse: {error}") from None
        self._line_starts = [0, *(match.end() for match in re.finditer(b"\n", self._content))]
        self._edits: list[tuple[int, str]] = []

    def one(self, nodes: Iterable[Node], what: str) -> Node:
        found = list(nodes)
        if len(found) != 1:
            raise Conflict(f"{self.path} should have exactly one {what}, and has {len(found)}")
        return found[0]

    def function(self, name: str, within: ast.AST | None = None) -> ast.FunctionDef:
        nodes = ast.walk(within) if within else self.module.body
        return self.one((n for n in nodes if isinstance(n, ast.FunctionDef) and n.name == name), f"{name}()")

    def assignment(self, name: str) -> ast.Assign | ast.AnnAssign:
        return self.one(assignments(ast.walk(self.module), name), f"assignment to {name}")

    def literal(self, name: str, kind: type[Node]) -> Node:
        value = self.assignment(name).value
        if not isinstance(value, kind):
            raise Conflict(f"{name} in {self.path} is not a plain {kind.__name__.lower()}")
        return value

    def assigned_call(self, function: str) -> tuple[ast.Assign, ast.Call]:
        """The statement `... = function(..., keyword=...)`."""
        found = (
            n for n in ast.walk(self.module) if isinstance(n, ast.Assign) and isinstance(n.value, ast.Call)
        )
        calls = [n for n in found if ast.unparse(n.value).startswith(f"{function}(")]
        statement = self.one(calls, f"assignment from {function}()")
        if not isinstance(statement.value, ast.Call) or not statement.value.keywords:
            raise Conflict(f"{function}() in {self.path} is not called with keywords")
        return statement, statement.value

    @cached_property
    def _code(self) -> str:
        return _canonical(self.module)

    def mentions(self, text: str) -> bool:
        """Whether the code has this text, as `ast.unparse` spells it. Comments do not count."""
        return text in self._code

    def holds(self, code: str) -> bool:
        """Whether these statements are there in a row, however they are formatted."""
        return self.mentions(_canonical(ast.parse(code)))

    def imports(self, name: str) -> bool:
        aliases = (node for node in module_level(self.module) if isinstance(node, ast.alias))
        return any((alias.asname or alias.name) == name for alias in aliases)

    def add_import(self, module: str, name: str) -> None:
        if self.imports(name):
            return
        imports = [node for node in self.module.body if isinstance(node, ast.Import | ast.ImportFrom)]
        if same := [node for node in imports if isinstance(node, ast.ImportFrom) and node.module == module]:
            self.add_item(same[0].names[-1], name)
        elif imports:
            self.insert_after(imports[-1], f"from {module} import {name}")
        else:
            raise Conflict(f"{self.path} has no imports to add {name} to")

    def insert_after(self, statement: ast.stmt, code: str) -> None:
        """On lines of their own, as far indented as the statement."""
        line_end = self._content.find(b"\n", self._span(statement)[1])
        place = len(self._content) if line_end < 0 else line_end
        self._edits.append((place, "\n" + textwrap.indent(code.rstrip(), self._indent(statement))))

    def insert_before(self, statement: ast.stmt, code: str) -> None:
        place = self._line_starts[statement.lineno - 1]
        self._edits.append((place, textwrap.indent(code, self._indent(statement))))

    def add_item(self, last: Placed, item: str, first: Placed | None = None) -> None:
        """Extend a list of names, arguments or entries, after the item that spans `first` to `last`."""
        first = first or last
        start, end = self._span(first)[0], self._span(last)[1]
        alone = not self._content[self._line_starts[first.lineno - 1] : start].strip()
        # An item on a line of its own keeps its comment.
        if alone and (rest := re.match(rb"[ \t]*,[ \t]*(#.*)?(?=\n)", self._content[end:])):
            self._edits.append((end + rest.end(), f"\n{self._indent(first)}{item},"))
        else:
            self._edits.append((end, f", {item}"))

    def edited(self) -> File:
        content = self._content
        for place, text in sorted(self._edits, key=lambda edit: edit[0])[::-1]:
            content = content[:place] + text.encode() + content[place:]
        return File(self._bom + content, self._mode)

    def _span(self, node: Placed) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        starts = self._line_starts
        return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset

    def _indent(self, node: Placed) -> str:
        line = self._content[self._line_starts[node.lineno - 1] : self._span(node)[0]].decode()
        return line[: len(line) - len(line.lstrip())]
