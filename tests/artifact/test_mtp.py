"""The MTP layer: found in either form, and never drafted with unless all of it can be loaded."""

import subprocess
import sys

import pytest

from sparkfleet.synth import synthesize
from sparkfleet_runtime.artifact import ArtifactError, check, open_artifact
from sparkfleet_runtime.artifact.mtp import mtp_by_names
from tests.artifact.support import CONFIG, INDEX, SMALL, editing, editing_tensors, read, rename_tensors

LAYER = SMALL["layers"]
PREFIX = f"model.language_model.layers.{LAYER}."


def retained(artifact):
    return {name for names in artifact.retained_tensors().values() for name in names if PREFIX in name}


def by_names(root):
    return mtp_by_names(open_artifact(root).config, read(root / INDEX)["weight_map"]).experts


def assert_served_without_drafts(root, *words):
    report, artifact = check(root), open_artifact(root)
    assert report.problems == []
    assert (artifact.mtp_layer, artifact.mtp_experts, report.mtp_experts) == (None, None, None)
    assert all(word in artifact.mtp.absence for word in words), artifact.mtp.absence
    with pytest.raises(ArtifactError, match="out of range"):
        artifact.experts(LAYER, 0)


@pytest.mark.parametrize("layout", ["hybrid", "sidecars", "q4", "unsliced"])
@pytest.mark.parametrize("form", ["bf16", "exl3"])
def test_either_form_is_found(tmp_path, sound, layout, form):
    root = synthesize(tmp_path, layout, mtp=form, **SMALL)
    artifact, report = open_artifact(root), check(root)
    assert (report.problems, report.warnings) == ([], [])
    assert (artifact.mtp_layer, artifact.mtp_experts, report.mtp_experts) == (LAYER, form, form)
    assert report.rank_bytes == check(sound(layout)).rank_bytes
    # The published layer has 25 tensors besides its experts.
    if form == "exl3":
        assert len(retained(artifact)) == 25
        (experts,) = artifact.experts(LAYER, 3)
        assert len(experts) == 9 and report.mtp_rank_bytes > experts.rank_bytes
    else:
        assert len(retained(artifact)) == 25 + 3 * 9
        assert report.mtp_rank_bytes > 9 * 3 * 128 * 128 * 2
    if layout != "sidecars":
        assert by_names(root) == form


def test_an_artifact_without_the_layer(copy):
    root = copy("unsliced")
    assert_served_without_drafts(root, "declares no MTP layer")
    with editing(root / CONFIG) as config:
        config["text_config"]["num_nextn_predict_layers"] = 1
    assert_served_without_drafts(root, "leaves out")
    assert check(root).warnings == []


@pytest.mark.parametrize(
    ("form", "lost"),
    [
        ("bf16", "eh_proj.weight"),
        ("bf16", "mlp.experts.8.down_proj.weight"),
        ("exl3", "self_attn.o_proj.weight"),
        ("exl3", "mlp.experts.8."),
        ("exl3", "mlp.experts."),
    ],
)
def test_a_layer_that_is_partly_there(tmp_path, form, lost):
    root = synthesize(tmp_path, "unsliced", mtp=form, **SMALL)
    rename_tensors(root, lambda name: None if name.startswith(PREFIX + lost) else name)
    assert_served_without_drafts(root, "cannot be loaded")
    assert "without drafting" in check(root).warnings[0]
    assert by_names(root) is None


def test_experts_in_another_codebook(tmp_path):
    root = synthesize(tmp_path, "unsliced", mtp="exl3", **SMALL)
    rename_tensors(root, lambda name: name.replace(".mcg", ".mul1") if PREFIX in name else name)
    assert_served_without_drafts(root, "mul1")
    assert by_names(root) is None


@pytest.mark.parametrize(
    ("form", "tail", "kind", "words"),
    [
        ("bf16", "mlp.experts.2.up_proj.weight", ("BF16", (256, 128)), "[256, 128]"),
        ("bf16", "mlp.experts.2.up_proj.weight", ("I16", (512, 128)), "I16"),
        ("exl3", "mlp.experts.2.up_proj.suh", ("F16", (64,)), "[64]"),
    ],
)
def test_a_tensor_of_the_wrong_kind(tmp_path, form, tail, kind, words):
    root = synthesize(tmp_path, "unsliced", mtp=form, **SMALL)
    with editing_tensors(root, read(root / INDEX)["weight_map"][PREFIX + tail]) as kinds:
        kinds[PREFIX + tail] = kind
    assert_served_without_drafts(root, words)


def test_real_heads_are_written_without_the_controllers_libraries(tmp_path):
    """A machine with a GPU may have only vLLM's."""
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['pyinfra', 'ansible', 'gevent', 'click']))\n"
        "from sparkfleet.synth import synthesize\n"
        "synthesize(sys.argv[1], 'q4', experts=4, hidden=128, layers=4, mtp='bf16', real_heads=True)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    report = check(tmp_path)
    assert (report.problems, report.mtp_experts) == ([], "bf16")
    text = read(tmp_path / CONFIG)["text_config"]
    assert (text["num_attention_heads"], text["linear_num_heads"], text["index_n_heads"]) == (64, 64, 32)
    assert text["index_share_for_mtp_iteration"]


@pytest.mark.parametrize("model_type", ["glm5_next_text", None])
def test_vllm_drafts_only_under_the_whole_models_type(tmp_path, model_type):
    root = synthesize(tmp_path, "unsliced", mtp="bf16", **SMALL)
    with editing(root / CONFIG) as config:
        del config["model_type"]
        if model_type:
            config["model_type"] = model_type
    assert_served_without_drafts(root, "model_type")
    assert by_names(root) is None
