"""Keeps vLLM from using programmatic dependent launch (PDL) on SM12x, which a GB10 is.

Why: PDL lets a kernel start before the one ahead of it has ended. Owners of Sparks report a race in the
    state of GLM-5.3-Flash's linear attention with it. No root cause is published.
Origin: written for sparkfleet, to the behaviour of MiaAI-Lab's patch for SM121.
Drop when: the pinned vLLM leaves SM12x out itself, and the verdict turns to not-needed.
"""

import ast

from sparkfleet.patches.kinds.shapes import Source, assignments
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.views import Tree
from sparkfleet.patches.verdicts import Proposal, Verdict

PACKAGE = "vllm"

_FILE = "vllm/platforms/cuda.py"
_INTERFACE = "vllm/platforms/interface.py"
_GATE = "is_arch_support_pdl"
_CAPABILITY = "major, _ = torch.cuda.get_device_capability(device)"
_EVERY_CHIP = "return major >= 9"
# As forks have it, and recipes leave it.
_WITHOUT_SM12X = (
    "return major in (9, 10)",
    "return major >= 9 and major != 12",
    "return 9 <= major < 12",
    "return False",
)
_GUARD = """\
if major == 12:
    # Linear attention is reported to race under PDL on SM12x.
    return False
"""
# From 0.36.0 on, the switch asks the platform for the capability.
_EVERY_CHIP_OF_THE_PLATFORM = "return cls.has_device_capability(90)"
_IS_FAMILY = "is_device_capability_family"
_GUARD_OF_THE_PLATFORM = _GUARD.replace("major == 12", f"cls.{_IS_FAMILY}(120)")


def plan(tree: Tree, machine: str) -> Proposal:
    if not _speaks_of_pdl(tree):
        return Proposal(Verdict.NOT_APPLICABLE, "this vLLM's platforms have no switch for PDL")
    source = Source(tree, _FILE)
    gate = source.function(_GATE, source.module)
    answer = gate.body[-1]
    if ast.unparse(answer) in _WITHOUT_SM12X:
        return Proposal(Verdict.NOT_NEEDED, f"{_GATE}() leaves SM12x out itself")

    guard = _guard_for(tree, gate)
    if source.holds(guard + ast.unparse(answer)):
        return Proposal(Verdict.APPLIED, "PDL is off on SM12x")
    source.insert_before(answer, guard)
    return Proposal(Verdict.APPLIES, "PDL is on for SM12x", {_FILE: source.edited()})


def _guard_for(tree: Tree, gate: ast.FunctionDef) -> str:
    answer = ast.unparse(gate.body[-1])
    if answer == _EVERY_CHIP_OF_THE_PLATFORM:
        if not Source(tree, _INTERFACE).mentions(f"def {_IS_FAMILY}("):
            raise Conflict(f"{_INTERFACE} should have {_IS_FAMILY}()")
        return _GUARD_OF_THE_PLATFORM
    capability = [ast.unparse(node) for node in assignments(ast.walk(gate), "(major, _)")]
    if capability != [_CAPABILITY] or answer != _EVERY_CHIP:
        raise Conflict(f"{_GATE}() in {_FILE} should read the GPU's capability and end in `{_EVERY_CHIP}`")
    return _GUARD


def _speaks_of_pdl(tree: Tree) -> bool:
    """A switch that was only renamed must be a conflict, so any mention counts."""
    for path in (_FILE, _INTERFACE):
        file = tree.read(path)
        if file and b"pdl" in file.content.lower():
            return True
    return False
