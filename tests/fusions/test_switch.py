import importlib
import os
import sys

import pytest

from sparkfleet_runtime import fusions
from sparkfleet_runtime.fusions import switch

pytestmark = pytest.mark.usefixtures("checkout")


def functions(architecture):
    module, prefix = importlib.import_module(switch.model_code(architecture)), architecture.title()
    classes = (getattr(module, prefix + name) for name in ("RMSNorm", "DecoderLayer"))
    return [module.apply_rotary_pos_emb, *(owner.forward for owner in classes)]


def everywhere(outcome):
    return {name: dict.fromkeys(("rope", "rmsnorm", "add_rmsnorm"), outcome) for name in ("llama", "qwen3")}


def test_enabling_twice_replaces_once_and_disabling_restores_each_its_own():
    own = functions("llama") + functions("qwen3")
    for _ in range(2):
        assert fusions.enable() == everywhere("applied")
        assert fusions.enable() == everywhere("already on")
        assert [function.__wrapped__ for function in functions("llama") + functions("qwen3")] == own
        fusions.disable()
        assert functions("llama") + functions("qwen3") == own


def test_it_selects_the_cpu_and_leaves_flaggems_for_the_script_to_import(monkeypatch):
    monkeypatch.setenv("GEMS_VENDOR", "nvidia")
    fusions.enable()
    assert (os.environ["TRITON_CPU_BACKEND"], os.environ["GEMS_VENDOR"]) == ("1", "nvidia")
    assert not [name for name in sys.modules if name.startswith("flag_gems")]


def test_a_kernel_that_does_not_run_is_named_and_the_others_go_on(checkout):
    checkout(rope="def _rope_bf16_jit(*args): raise OSError('no g++')")
    rope = functions("llama")[0]
    outcomes = fusions.enable()["llama"]
    assert outcomes["rope"] == "unavailable: FlagGems' kernel does not run (OSError: no g++)"
    assert (outcomes["rmsnorm"], functions("llama")[0]) == ("applied", rope)


def test_a_missing_target_is_not_taken_for_one_that_is_on(monkeypatch):
    monkeypatch.delattr(f"{switch.model_code('qwen3')}.apply_rotary_pos_emb")
    outcomes = fusions.enable()
    assert outcomes["qwen3"]["rope"].startswith("unavailable: transformers' qwen3 code")
    assert outcomes["llama"]["rope"] == "applied"


def test_another_kind_of_decoder_layer_is_left_alone(monkeypatch):
    def forward(self, hidden_states, position_embeddings=None) -> tuple: ...

    monkeypatch.setattr(f"{switch.model_code('llama')}.LlamaDecoderLayer.forward", forward)
    assert "another decoder layer" in fusions.enable()["llama"]["add_rmsnorm"]
    assert functions("llama")[2] is forward
