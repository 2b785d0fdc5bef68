"""Teaches FlashInfer's B12x MoE backend the clamped SwiGLU-OAI activation.

Why: without it, NVFP4 models with that activation cannot use the backend made for the GB10.
    GLM-5.3-Flash is not one of them; this serves other models on the same hosts.
Origin: written for sparkfleet, to the behaviour of the run-time part of vLLM pull request 47392.
Drop when: the pinned vLLM has that pull request, and the verdict turns to not-needed.
"""

import ast

from sparkfleet.patches.kinds.shapes import Source
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.views import Tree
from sparkfleet.patches.verdicts import Proposal, Verdict

PACKAGE = "vllm"

_UTILS = "vllm/utils/flashinfer.py"
_EXPERTS = "vllm/model_executor/layers/fused_moe/experts/flashinfer_b12x_moe.py"
_ORACLE = "vllm/model_executor/layers/fused_moe/oracle/nvfp4.py"
_PROBE = "has_flashinfer_b12x_moe_activation"
_OAI = "MoEActivation.SWIGLUOAI_UNINTERLEAVE"
_BACKEND = "NvFp4MoeBackend.FLASHINFER_B12X"
_OLD_SUPPORTS = (
    "return activation in (MoEActivation.SILU, MoEActivation.RELU2_NO_MUL)",
    "return activation in (MoEActivation.SILU, MoEActivation.GELU_TANH, MoEActivation.RELU2_NO_MUL)",
)

_PROBE_CODE = f'''

@functools.cache
def {_PROBE}() -> bool:
    """Return `True` if FlashInfer's B12x MoE wrapper takes a SwiGLU limit."""
    import inspect

    if not has_flashinfer_b12x_moe():
        return False
    wrapper = getattr(_get_submodule("flashinfer.fused_moe"), "B12xMoEWrapper", None)
    try:
        return "swiglu_limit" in inspect.signature(wrapper).parameters
    except (TypeError, ValueError):
        return False
'''
_CONSTRUCTOR = f"""
self.swiglu_alpha = quant_config.gemm1_alpha
if self.swiglu_alpha is None:
    self.swiglu_alpha = moe_config.swiglu_alpha
self.swiglu_beta = quant_config.gemm1_beta
if self.swiglu_beta is None:
    self.swiglu_beta = moe_config.swiglu_beta
self.swiglu_limit = quant_config.gemm1_clamp_limit
if self.swiglu_limit is None:
    self.swiglu_limit = moe_config.swiglu_limit
if moe_config.activation == {_OAI}:
    if self.swiglu_limit is None:
        raise ValueError("swigluoai_uninterleave requires a swiglu_limit.")
elif self.swiglu_limit is not None:
    raise ValueError(
        "FlashInferB12xExperts applies a swiglu_limit only with "
        f"swigluoai_uninterleave, not with {{moe_config.activation!r}}."
    )
"""
_SUPPORTS = f"""\
if activation == {_OAI}:
    return {_PROBE}()
"""
_WRAPPER = """\
swiglu_kwargs = {}
if self.swiglu_limit is not None:
    # Unset means vLLM's 1.0 and 0.0, not the wrapper's own 1.702 and 1.0.
    swiglu_kwargs = {
        "swiglu_alpha": 1.0 if self.swiglu_alpha is None else self.swiglu_alpha,
        "swiglu_beta": 0.0 if self.swiglu_beta is None else self.swiglu_beta,
        "swiglu_limit": self.swiglu_limit,
    }

"""
_CLAMP = f"""\
if (
    config.activation == {_OAI}
    and {_PROBE}()
):
    NVFP4_BACKENDS_WITH_CLAMP.add({_BACKEND})
"""


def plan(tree: Tree, machine: str) -> Proposal:
    if tree.read(_EXPERTS) is None:
        return Proposal(Verdict.NOT_APPLICABLE, "this vLLM has no FlashInfer B12x MoE backend")
    utils, experts, oracle = sources = [Source(tree, path) for path in (_UTILS, _EXPERTS, _ORACLE)]
    activations = experts.literal("_ACTIVATION_MAP", ast.Dict)
    clamping = oracle.literal("NVFP4_BACKENDS_WITH_CLAMP", ast.Set)
    is_member = _BACKEND in map(ast.unparse, clamping.elts)
    is_mapped = _OAI in (ast.unparse(key) for key in activations.keys if key)
    blocks = [utils.holds(_PROBE_CODE), *map(experts.holds, (_CONSTRUCTOR, _SUPPORTS, _WRAPPER))]

    if is_mapped and (is_member or oracle.mentions(f"NVFP4_BACKENDS_WITH_CLAMP.add({_BACKEND})")):
        links = [utils.mentions(repr(_PROBE)), experts.imports(_PROBE), experts.mentions("**swiglu_kwargs")]
        if all(blocks + links) and (is_member or (oracle.holds(_CLAMP) and oracle.imports(_PROBE))):
            return Proposal(Verdict.APPLIED, "all three files have it")
        if not any(blocks) and utils.mentions(f"def {_PROBE}(") and experts.mentions("swiglu_limit"):
            return Proposal(Verdict.NOT_NEEDED, "this vLLM has its own SwiGLU-OAI for B12x")
    if traces := [s.path for s in sources if s.mentions(_PROBE)] + [_EXPERTS] * experts.mentions("swiglu_"):
        raise Conflict(f"it is half applied, or was edited since: see {traces[0]}. Reinstall vLLM")
    if is_mapped:
        raise Conflict(f"{_EXPERTS} maps {_OAI} in a way of its own")

    _edit_utils(utils)
    _edit_experts(experts, activations)
    if not is_member:
        oracle.add_import("vllm.model_executor.layers.fused_moe.activation", "MoEActivation")
        oracle.add_import("vllm.utils.flashinfer", _PROBE)
        oracle.insert_after(oracle.assignment("NVFP4_BACKENDS_WITH_CLAMP"), _CLAMP)
    return Proposal(Verdict.APPLIES, "B12x lacks SwiGLU-OAI", {s.path: s.edited() for s in sources})


def _edit_utils(utils: Source) -> None:
    utils.insert_after(utils.function("has_flashinfer_b12x_moe"), _PROBE_CODE)
    names = utils.literal("__all__", ast.List).elts
    export = utils.one(
        (n for n in names if ast.unparse(n) == "'has_flashinfer_b12x_moe'"), "export of B12x MoE"
    )
    utils.add_item(export, f'"{_PROBE}"')


def _edit_experts(experts: Source, activations: ast.Dict) -> None:
    owner = experts.one(
        (
            node
            for node in experts.module.body
            if isinstance(node, ast.ClassDef) and activations in ast.walk(node)
        ),
        "class with the activation map",
    )
    experts.add_import("vllm.utils.flashinfer", _PROBE)
    if not activations.keys:
        raise Conflict(f"{_EXPERTS} has an empty activation map")
    experts.add_item(activations.values[-1], f'{_OAI}: "swigluoai_uninterleave"', activations.keys[-1])
    experts.insert_after(experts.function("__init__", owner).body[-1], _CONSTRUCTOR)

    body = experts.function("_supports_activation", owner).body
    code = [statement for statement in body if not isinstance(statement, ast.Expr)]
    if len(code) != 1 or ast.unparse(code[0]) not in _OLD_SUPPORTS:
        raise Conflict(f"_supports_activation() in {_EXPERTS} has neither of the two known shapes")
    experts.insert_before(code[0], _SUPPORTS)

    statement, call = experts.assigned_call("B12xMoEWrapper")
    experts.insert_before(statement, _WRAPPER)
    experts.add_item(call.keywords[-1], "**swiglu_kwargs")
