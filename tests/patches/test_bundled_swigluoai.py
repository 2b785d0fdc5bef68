"""vllm-b12x-swigluoai on real releases, and what the patched modules then do."""

import ast
import builtins
import re
import sys
from functools import cache
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import pytest

from sparkfleet.patches.kinds.catalog import Bundled
from sparkfleet.patches.planning.planner import plan_series
from sparkfleet.patches.tree.files import File
from sparkfleet.patches.tree.views import Overlay
from tests.patches import releases

pytestmark = pytest.mark.slow
MOE = "vllm/model_executor/layers/fused_moe"
UTILS, ORACLE = "vllm/utils/flashinfer.py", f"{MOE}/oracle/nvfp4.py"
EXPERTS, ACTIVATION = f"{MOE}/experts/flashinfer_b12x_moe.py", f"{MOE}/activation.py"
OAI = "SWIGLUOAI_UNINTERLEAVE"


def outcome(tree):
    return plan_series(tree, [Bundled("vllm-b12x-swigluoai")], "aarch64").outcomes[0]


@cache
def patched(version):
    tree = releases.tree(f"vllm-{version}")
    return Overlay(tree, {path: edit.after for path, edit in outcome(tree).changes.items()})


def edited(tree, path, old, new):
    assert old in tree.text(path)
    return Overlay(tree, {path: File(tree.text(path).replace(old, new).encode())})


@pytest.mark.parametrize(
    ("version", "verdict"),
    [("0.21.0", "not-applicable"), ("0.24.0", "conflict"), ("0.25.1", "applies"), ("0.35.0", "applies")],
)
def test_verdicts(version, verdict):
    assert outcome(releases.tree(f"vllm-{version}")).verdict == verdict
    if verdict == "applies":
        assert set(patched(version).files) == {UTILS, EXPERTS, ORACLE}
        assert outcome(patched(version)).verdict == "applied"


@pytest.mark.parametrize("path", [UTILS, EXPERTS, ORACLE])
def test_half_applied_or_incomplete_is_a_conflict(path):
    plain, whole = releases.tree("vllm-0.35.0"), patched("0.35.0")
    assert outcome(Overlay(whole, {path: plain.read(path)})).verdict == "conflict"
    assert outcome(Overlay(plain, {path: whole.read(path)})).verdict == "conflict"
    assert outcome(Overlay(plain, {path: None})).verdict == (
        "not-applicable" if path == EXPERTS else "conflict"
    )


@pytest.mark.parametrize(("comment", "changed"), [("", False), ("# ", True)])
def test_a_member_of_the_clamp_set_needs_nothing_but_a_comment_is_no_member(comment, changed):
    opening = "NVFP4_BACKENDS_WITH_CLAMP = {\n"
    member = f"{opening}        {comment}NvFp4MoeBackend.FLASHINFER_B12X,\n"
    tree = edited(releases.tree("vllm-0.35.0"), ORACLE, opening, member)
    changes = outcome(tree).changes
    assert EXPERTS in changes and (ORACLE in changes) == changed
    assert outcome(Overlay(tree, {path: edit.after for path, edit in changes.items()})).verdict == "applied"


def test_a_third_shape_of_supports_activation_is_a_conflict():
    tree = edited(releases.tree("vllm-0.35.0"), EXPERTS, "            MoEActivation.SILU,\n", "")
    assert "_supports_activation" in outcome(tree).reason


class Base:
    """For vLLM's base classes, which need its whole CUDA build."""

    def __init__(self, *args, **keywords):
        pass

    def __class_getitem__(cls, item):
        return cls

    @staticmethod
    def maybe_skip_for_requantization_source(*args):
        return None

    def return_or_raise(self, backend, *args):
        return backend, None

    @staticmethod
    def is_supported_config(*args):
        return True, None


def new_wrapper(*, swiglu_limit=None, **keywords):
    return keywords | ({} if swiglu_limit is None else {"swiglu_limit": swiglu_limit})


def old_wrapper(**keywords):
    return keywords


class Vllm:
    """The patched modules and the activations, run for real. Whatever else they import is a stand-in."""

    def __init__(self, version, wrapper, available=True):
        self.tree, self.modules = patched(version), {}
        self.flashinfer = SimpleNamespace(**{"B12xMoEWrapper": wrapper} if wrapper else {})
        utils = self.load(UTILS)
        utils.has_flashinfer_b12x_moe = lambda: available
        utils._get_submodule = {"flashinfer.fused_moe": self.flashinfer}.get
        self.activations = self.load(ACTIVATION).MoEActivation
        self.experts = self.load(EXPERTS).FlashInferB12xExperts

    def load(self, path):
        if path not in self.modules:
            module = self.modules[path] = ModuleType(__name__)
            module.__builtins__ = vars(builtins) | {"__import__": self._import}
            exec(compile(self.tree.text(path), path, "exec"), vars(module))
        return self.modules[path]

    def _import(self, name, globals=None, locals=None, fromlist=(), level=0):
        if name.partition(".")[0] in sys.stdlib_module_names:
            return __import__(name, fromlist=fromlist)
        if name == "flashinfer.fused_moe":
            return self.flashinfer
        if (path := name.replace(".", "/") + ".py") in (UTILS, EXPERTS, ACTIVATION):
            return self.load(path)
        other = MagicMock(MoEKernelOracle=Base)
        other.model_executor.layers.fused_moe.modular_kernel.FusedMoEExpertsModular = Base
        return other

    def config(self, activation, alpha=None, beta=None, limit=None):
        values = {"swiglu_alpha": alpha, "swiglu_beta": beta, "swiglu_limit": limit}
        return MagicMock(activation=self.activations[activation], moe_backend="flashinfer_b12x", **values)

    def wrapper_arguments(self, activation, moe=(), quant=(None, None, None)):
        values = dict(zip(("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"), quant, strict=True))
        experts = self.experts(self.config(activation, *moe), SimpleNamespace(quant_dtype="nvfp4", **values))
        experts._ensure_wrapper()
        return [
            experts._wrapper.get(name)
            for name in ("activation", "swiglu_alpha", "swiglu_beta", "swiglu_limit")
        ]

    def select(self, activation):
        return (
            self.load(ORACLE).select_nvfp4_moe_backend(self.config(activation, limit=7.0), None, None)[0].name
        )


@pytest.fixture(params=["0.25.1", "0.35.0"])
def version(request):
    return request.param


def test_the_settings_that_the_patch_reads_exist_in_the_real_configs(version):
    tree = patched(version)
    classes = {
        n.name: ast.unparse(n)
        for n in ast.parse(tree.text(f"{MOE}/config.py")).body
        if isinstance(n, ast.ClassDef)
    }
    read = set(re.findall(r"(moe|quant)_config\.((?:swiglu|gemm1)_\w+)", tree.text(EXPERTS)))
    assert len(read) == 6
    for owner, name in read:
        assert f"{name}:" in classes["FusedMoEConfig" if owner == "moe" else "FusedMoEQuantConfig"]


def test_the_wrapper_gets_all_three_values_and_the_quant_config_wins(version):
    arguments, name = Vllm(version, new_wrapper).wrapper_arguments, "swigluoai_uninterleave"
    assert arguments(OAI, (None, None, 7.0)) == [name, 1.0, 0.0, 7.0]
    assert arguments(OAI, (1.7, 1.0, 7.0)) == [name, 1.7, 1.0, 7.0]
    assert arguments(OAI, (1.7, 1.0, 7.0), (None, 0.0, 5.0)) == [name, 1.7, 0.0, 5.0]
    assert arguments("SILU") == ["silu", None, None, None]
    with pytest.raises(ValueError, match="requires a swiglu_limit"):
        arguments(OAI)
    with pytest.raises(ValueError, match="only with"):
        arguments("SILU", (None, None, 10.0))


def test_the_backend_is_offered_with_a_clamp_for_that_activation_only(version):
    vllm = Vllm(version, new_wrapper)
    assert "has_flashinfer_b12x_moe_activation" in vllm.load(UTILS).__all__
    assert vllm.experts._supports_activation(vllm.activations[OAI])
    assert vllm.select(OAI) == "FLASHINFER_B12X"
    with pytest.raises(ValueError, match="SwiGLU clamp"):
        vllm.select("SILU")


@pytest.mark.parametrize(("wrapper", "available"), [(old_wrapper, True), (None, True), (new_wrapper, False)])
def test_without_flashinfers_support_nothing_changes(version, wrapper, available):
    vllm = Vllm(version, wrapper, available)
    assert not vllm.experts._supports_activation(vllm.activations[OAI])
    assert vllm.experts._supports_activation(vllm.activations.SILU)
    with pytest.raises(ValueError, match="SwiGLU clamp"):
        vllm.select(OAI)
