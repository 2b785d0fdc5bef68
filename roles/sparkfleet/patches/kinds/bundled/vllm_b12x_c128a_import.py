"""Imports the constant that DeepSeek V4's sparse attention reads and never binds. Opt-in.

Why: on one branch the constant lives in a helper module, so reading it here raises a NameError.
Origin: written for sparkfleet, for the B12X branch of local-inference-lab's vLLM. No release has the fault.
Drop when: that branch binds the name, and the verdict on it turns to not-needed or applied.
"""

import ast

from sparkfleet.patches.kinds.shapes import Source, assignments, module_level
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.views import Tree
from sparkfleet.patches.verdicts import Proposal, Verdict

PACKAGE = "vllm"
SWITCH = "VLLM_PATCH_B12X_C128A_ALIGNMENT"

_NAME = "_C128A_TOPK_ALIGNMENT"
_FILE = "vllm/models/deepseek_v4/sparse_mla.py"
_HELPER = "vllm.v1.attention.backends.mla.compressor_utils"


def plan(tree: Tree, machine: str) -> Proposal:
    if tree.read(_FILE) is None:
        return Proposal(Verdict.NOT_APPLICABLE, f"there is no {_FILE}")
    source = Source(tree, _FILE)
    if not any(_is_name(node, ast.Load) for node in ast.walk(source.module)):
        return Proposal(Verdict.NOT_NEEDED, f"{_FILE} does not read {_NAME}")
    imports = [
        n for n in module_level(source.module) if isinstance(n, ast.ImportFrom) and n.module == _HELPER
    ]
    if any(alias.name == _NAME and alias.asname in (None, _NAME) for node in imports for alias in node.names):
        return Proposal(Verdict.APPLIED, f"{_NAME} is imported from the helper")
    if _bindings(source):
        return Proposal(Verdict.NOT_NEEDED, f"{_FILE} binds {_NAME} itself")

    helper = Source(tree, _HELPER.replace(".", "/") + ".py")
    last = _bindings(helper)[-1:]
    if not any(ast.unparse(node.value) == "128" for node in assignments(last, _NAME) if node.value):
        found = f"`{ast.unparse(last[0])}`" if last else "no value"
        raise Conflict(f"{helper.path} should set {_NAME} to 128, and has {found}")
    statement = source.one(imports, f"import from {_HELPER}")
    if statement.names[-1].name == "*":
        raise Conflict(f"{_FILE} imports * from {_HELPER}, to which no name can be added")
    source.add_item(statement.names[-1], _NAME)
    return Proposal(Verdict.APPLIES, f"{_NAME} is read and never bound", {_FILE: source.edited()})


def _is_name(node: ast.AST, use: type[ast.expr_context]) -> bool:
    return isinstance(node, ast.Name) and node.id == _NAME and isinstance(node.ctx, use)


def _bindings(source: Source) -> list[ast.AST]:
    """In source order: plain assignments as their statement, other bindings as they are."""
    nodes = list(module_level(source.module))
    plain = assignments(nodes, _NAME)
    # Their targets are counted with the statement. A bare annotation's target binds nothing.
    targets = [n.target for n in nodes if isinstance(n, ast.AnnAssign | ast.comprehension)]
    targets += [target for n in plain if isinstance(n, ast.Assign) for target in n.targets]
    return [
        node
        for node in nodes
        if node in plain
        or (_is_name(node, ast.Store) and node not in targets)
        or (isinstance(node, ast.alias) and (node.asname or node.name) == _NAME)
        or (isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == _NAME)
    ]
