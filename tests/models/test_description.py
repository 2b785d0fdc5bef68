import pytest

from sparkfleet.models import assumed, describe
from sparkfleet.models.description import folder_name
from sparkfleet.models.memory import USUAL_ARGUMENTS
from sparkfleet.synth import synthesize
from sparkfleet_runtime.artifact import check
from sparkfleet_runtime.artifact.contents import FolderContents
from sparkfleet_runtime.artifact.summary import summarize
from tests.artifact.plain import CONFIG, write_plain
from tests.artifact.support import SMALL, editing

KINDS = ["linear", "linear", "linear", "full", "linear", "linear"]


def describe_folder(root, device):
    report = check(root)
    assert report.ok, report.problems
    return describe(summarize(FolderContents(root), report), folder_name(str(root)), device)


def test_a_plain_model_gets_nothing_of_glms(tmp_path):
    model = describe_folder(write_plain(tmp_path / "My Llama"), "cuda")
    assert (model.served_name, model.exl3, model.mtp_experts) == ("My Llama", False, None)
    assert model.defaults == ("--max-model-len", "auto", *USUAL_ARGUMENTS["cuda"])
    assert model.small.config == CONFIG | {"num_hidden_layers": 2}
    assert "sparkfleet" not in " ".join(model.small.loading)


def test_glm_gets_its_familys_defaults(tmp_path):
    model = describe_folder(synthesize(tmp_path, mtp="exl3", **SMALL), "cuda")
    assert (model.served_name, model.exl3, model.mtp_experts) == ("glm-5.3-flash", True, "exl3")
    assert "glm45" in model.defaults and model.chat_template
    # So what provision.py has checked without a model still holds for this one.
    assert (model.defaults, model.small) == (assumed("cuda").defaults, assumed("cuda").small)


def test_glm_in_fp8_gets_the_defaults_and_not_the_plugin(tmp_path):
    names = [f"model.language_model.layers.{layer}.mlp.experts.0.up_proj.weight" for layer in (3, 4)]
    write_plain(tmp_path, names, model_type="glm5_next", quantization_config={"quant_method": "fp8"})
    model = describe_folder(tmp_path, "cuda")
    assert (model.served_name, model.exl3) == ("glm-5.3-flash", False)
    assert "glm45" in model.defaults
    assert model.small.config["quantization_config"] == {"quant_method": "fp8"}
    assert "sparkfleet" not in " ".join(model.small.loading)


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        ({"first_k_dense_replace": 3, "moe_layer_freq": 1}, {"num_hidden_layers": 4}),
        ({"layer_types": KINDS}, {"num_hidden_layers": 4, "layer_types": KINDS[:4]}),
        ({"layer_norm_epsilon": 1e-5, "mlp_only_layers": []}, {"num_hidden_layers": 2}),
        ({"mlp_only_layers": [5]}, None),
        ({"hybrid_override_pattern": "M-M*M-"}, None),
        ({"linear_attn_config": {"full_attn_layers": [5]}}, None),
        ({"auto_map": {"AutoConfig": "own.Config"}}, None),
        ({"vocab_size": 100}, None),
        ({"num_hidden_layers": "six"}, None),
    ],
)
def test_the_small_model_has_every_kind_of_layer_or_is_left_out(tmp_path, config, changes):
    small = describe_folder(write_plain(tmp_path, **config), "cpu").small
    assert (small and small.config) == (changes and CONFIG | config | changes)


def test_a_chat_template_is_found_in_either_place(tmp_path):
    assert not describe_folder(write_plain(tmp_path), "cpu").chat_template
    with editing(tmp_path / "tokenizer_config.json") as tokenizer:
        tokenizer["chat_template"] = "{{ messages }}"
    assert describe_folder(tmp_path, "cpu").chat_template
    (write_plain(tmp_path) / "chat_template.jinja").write_text("{{ messages }}")
    assert describe_folder(tmp_path, "cpu").chat_template


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("/data/gpt2/", "gpt2"),
        ("/hub/models--openai-community--gpt2/snapshots/607a", "openai-community/gpt2"),
    ],
)
def test_a_folders_name(folder, name):
    assert folder_name(folder) == name
