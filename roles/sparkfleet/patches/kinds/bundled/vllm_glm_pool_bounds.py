"""Makes GLM-5.3-Flash's sparse indexer drop a pool id that lies beyond its request's complete pools.

Why: the kernel that turns pool ids into token indices checks only that an id is not negative. With a larger
    one, attention reads the cache past the request's end.
Origin: written for sparkfleet, to the behaviour of MiaAI-Lab's patch for SM121.
Drop when: the pinned vLLM bounds the id itself, and the verdict turns to not-needed.
"""

import ast

from sparkfleet.patches.kinds.shapes import Source, assignments
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.views import Tree
from sparkfleet.patches.verdicts import Proposal, Verdict

PACKAGE = "vllm"

_MODEL = "vllm/models/glm5next"
_FILE = f"{_MODEL}/nvidia/ops/kpool_compress.py"
_KERNEL = "_expand_pools_and_append_tail_kernel"
_POOLS = "pool_len = seq_len // POOL_SIZE"
_UNBOUNDED = "hist_out = tl.where(pid >= 0, hist_val, -1)"
_BOUND = "pid = tl.where(pid < pool_len, pid, -1)"


def plan(tree: Tree, machine: str) -> Proposal:
    if not tree.has_folder(_MODEL):
        return Proposal(Verdict.NOT_APPLICABLE, "this vLLM has no GLM-5.3-Flash")
    source = Source(tree, _FILE)
    body = source.function(_KERNEL).body
    history = source.one(assignments(body, "hist_out"), f"assignment to hist_out in {_KERNEL}()")
    earlier = [ast.unparse(statement) for statement in body[: body.index(history)]]
    if _POOLS not in earlier:
        raise Conflict(f"{_KERNEL}() in {_FILE} should have `{_POOLS}` before it sets hist_out")
    if "(pid < pool_len)" in ast.unparse(history):
        return Proposal(Verdict.NOT_NEEDED, "this vLLM bounds the pool id itself")
    if ast.unparse(history) != _UNBOUNDED:
        raise Conflict(f"{_KERNEL}() in {_FILE} should have `{_UNBOUNDED}`, and has `{ast.unparse(history)}`")
    if earlier[-1] == _BOUND:
        return Proposal(Verdict.APPLIED, "the pool id is bounded")
    source.insert_before(history, f"# Only the request's complete pools are history.\n{_BOUND}\n")
    return Proposal(Verdict.APPLIES, "a pool id may point past its request", {_FILE: source.edited()})
