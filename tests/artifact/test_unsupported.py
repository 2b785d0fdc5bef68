"""Sound artifacts that we cannot run get one message, which names what is foreign."""

import re

import pytest

from sparkfleet.synth import synthesize
from sparkfleet_runtime.artifact import check
from tests.artifact.support import CONFIG, assert_refused, editing, rename_tensors


def assert_unsupported(root, *words):
    assert_refused(root, *words)
    # Sidecars may still give the size of a shard from before the test rewrote it.
    assert len([problem for problem in check(root).problems if ".json says" not in problem]) == 1


@pytest.mark.parametrize(
    ("section", "values", "words"),
    [
        (None, {"architectures": ["GlmMoeDsaForCausalLM"]}, "architecture 'GlmMoeDsaForCausalLM'"),
        (None, {"model_type": "llama"}, "model type 'llama'"),
        ("quantization_config", {"codebook": "mul1"}, "codebook 'mul1'"),
        ("quantization_config", {"mcg": False}, "codebook '3inst'"),
        ("text_config", {"moe_intermediate_size": 832}, "832, but EXL3 needs a multiple of 128"),
        ("text_config", {"mlp_layer_types": ["dense"] * 5}, "no layer has routed experts"),
    ],
)
def test_a_foreign_config(copy, section, values, words):
    root = copy("3.0bpw")
    with editing(root / CONFIG) as config:
        config.get(section, config).update(values)
    assert_unsupported(root, CONFIG, words)


def test_the_quantization_config_may_be_a_file_of_its_own(hybrid):
    with editing(hybrid / CONFIG) as config, editing(hybrid / "quantization_config.json") as quantization:
        del config["quantization_config"]
        quantization["codebook"] = "mul1"
    assert_unsupported(hybrid, "quantization_config.json", "codebook 'mul1'")


@pytest.mark.parametrize(
    ("rename", "words"),
    [
        (lambda name: name.replace(".mcg", ".mul1"), "codebook 'mul1'"),
        (lambda name: None if name.endswith(".mcg") else name, "codebook '3inst'"),
        (lambda name: name.replace(".trellis", ".weight"), "experts that are not EXL3"),
        (lambda name: name.replace("lm_head.weight", "lm_head.trellis"), "stock ExLlamaV3"),
        (lambda name: name.replace(".rank3.", ".rank7."), "sliced for TP8"),
    ],
)
def test_foreign_tensors_under_a_config_that_does_not_say_so(hybrid, rename, words):
    rename_tensors(hybrid, rename)
    assert_unsupported(hybrid, words)


@pytest.mark.parametrize("width_declared", [True, False])
def test_slices_for_two_ranks(tmp_path, width_declared):
    root = synthesize(tmp_path, "3.0bpw", experts=2, hidden=128, width=1024, layers=4)
    rename_tensors(root, lambda name: None if re.search(r"\.rank[23]\.", name) else name)
    with editing(root / CONFIG) as config:
        config["text_config"]["moe_intermediate_size"] = 512 if width_declared else None
    assert_unsupported(root, "layer 3 expert 0 is sliced for TP2")


def test_a_missing_rank_is_damage_and_no_other_tp_size(hybrid):
    rename_tensors(hybrid, lambda name: None if ".rank3." in name else name)
    assert_refused(hybrid, "layer 3 expert 0 is missing its tensor gate_proj.rank3", rank=3)
