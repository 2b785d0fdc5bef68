"""Fills the pool ids of GLM-5.3-Flash's sparse indexer with -1 before the top-k kernel writes them.

Why: they start as uninitialised memory, so a slot that the kernel leaves out names a pool at random. Owners
    of Sparks report crashes and wrong answers on long prompts without this. -1 means "no pool".
Origin: written for sparkfleet, to the behaviour of MiaAI-Lab's patch for SM121.
Drop when: the pinned vLLM fills them itself, and the verdict turns to not-needed.
"""

import ast
from itertools import pairwise

from sparkfleet.patches.kinds.shapes import Source, assignments
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.views import Tree
from sparkfleet.patches.verdicts import Proposal, Verdict

PACKAGE = "vllm"

_MODEL = "vllm/models/glm5next"
_FILE = f"{_MODEL}/nvidia/sparse_indexer.py"
_NAME = "pool_topk"
_FILL = f"{_NAME}.fill_(-1)"
# The specialised decoding has a buffer of its own, and does not run on SM12x.
_STAGED = "kpool_stage.pool_ids"


def plan(tree: Tree, machine: str) -> Proposal:
    if not tree.has_folder(_MODEL):
        return Proposal(Verdict.NOT_APPLICABLE, "this vLLM has no GLM-5.3-Flash")
    source = Source(tree, _FILE)
    allocations = [node for node in assignments(ast.walk(source.module), _NAME) if _callee(node) != _STAGED]
    if not allocations:
        raise Conflict(f"{_FILE} should allocate {_NAME}, and does not")
    uninitialised = [node for node in allocations if not _starts_filled(node)]
    if not uninitialised:
        return Proposal(Verdict.NOT_NEEDED, f"this vLLM fills {_NAME} itself")

    filled = _followed_by_the_fill(source)
    unfilled = [node for node in uninitialised if node not in filled]
    if not unfilled:
        return Proposal(Verdict.APPLIED, f"{_NAME} is filled with -1")
    for node in unfilled:
        if _callee(node) != "torch.empty":
            raise Conflict(f"{_FILE}:{node.lineno} should make {_NAME} with torch.empty(), and does not")
        source.insert_after(node, f"{_FILL}  # The top-k kernel may leave slots unwritten.")
    return Proposal(Verdict.APPLIES, "the indexer's pool ids start uninitialised", {_FILE: source.edited()})


def _callee(statement: ast.Assign | ast.AnnAssign) -> str | None:
    if isinstance(statement.value, ast.Call):
        return ast.unparse(statement.value.func)
    return None


def _starts_filled(statement: ast.Assign | ast.AnnAssign) -> bool:
    call = statement.value
    if not isinstance(call, ast.Call) or _callee(statement) != "torch.full":
        return False
    fill_values = call.args[1:] + [keyword.value for keyword in call.keywords if keyword.arg == "fill_value"]
    return [ast.unparse(value) for value in fill_values] == ["-1"]


def _followed_by_the_fill(source: Source) -> list[ast.stmt]:
    found = []
    for node in ast.walk(source.module):
        for _, block in ast.iter_fields(node):
            if not isinstance(block, list):
                continue
            for statement, following in pairwise(block):
                if isinstance(following, ast.Expr) and ast.unparse(following) == _FILL:
                    found.append(statement)
    return found
