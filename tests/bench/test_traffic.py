"""The estimate of what a step reads, against what was counted on a GPU and against plain arithmetic."""

from math import prod

import pytest

from sparkfleet.models.traffic import Step, Traffic, Unknown
from sparkfleet.synth import model as synthetic
from sparkfleet.synth import synthesize
from sparkfleet.synth.retained import retained_tensors
from sparkfleet_runtime.artifact import check
from sparkfleet_runtime.artifact.shard import Stored
from sparkfleet_runtime.node.bench import weights
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.plugin.launch import ARGUMENTS, drafting_arguments, in_eight_bits

DEFAULT = [*in_eight_bits(ARGUMENTS), *drafting_arguments()]
LLAMA = {
    "num_hidden_layers": 1,
    "hidden_size": 100,
    "vocab_size": 1000,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA_SHAPES = {
    "model.embed_tokens.weight": (1000, 100),
    "model.layers.0.self_attn.q_proj.weight": (100, 100),
    "model.layers.0.self_attn.k_proj.weight": (50, 100),
    "model.layers.0.input_layernorm.weight": (100,),
}
EXPERT_SHAPES = {f"model.layers.0.mlp.experts.{number}.up_proj.weight": (10, 100) for number in range(4)}


def weights_of(config, shapes):
    tensors = {}
    for name, shape in shapes.items():
        weights.add(tensors, name, Stored(0, 2 * prod(shape), "BF16", shape))
    return {"config": config, "chat_template": True, "tensors": tensors}


def launch(args=(), ranks=1, pipeline=1):
    return {"args": list(args), "addresses": ["rank"] * ranks * pipeline, "pipeline": pipeline}


@pytest.fixture(scope="module")
def glm():
    """GLM-5.3-Flash at its real shapes, with K4 experts in four slices."""
    model = synthetic.Model(0, 288, 4096, 2048, 45, {4: 288}, "bf16", synthetic.REAL)
    shapes = {tensor.name: tensor.shape for tensor in retained_tensors(model)}
    shapes["lm_head.weight"] = (154_880, 4096)
    found = weights_of(model.config(), shapes)
    size = 288 * 4 * 3 * (4096 * 512 // 2 + 2 * (4096 + 512))
    for layer in model.moe_layers:
        name = f"model.language_model.layers.{layer}.mlp.experts.packed"
        found["tensors"][name] = {"dtype": "U8", "values": size, "size": size}
    return found


@pytest.mark.parametrize(
    ("args", "batch", "drafts", "tokens_a_step", "counted"),
    [
        (ARGUMENTS, 1, 0, 1, 5.81),
        (ARGUMENTS, 4, 0, 4, 2.25),
        (ARGUMENTS, 8, 0, 8, 1.61),
        (DEFAULT, 1, 2, 2.24, 2.87),
        (DEFAULT, 4, 1, 6.88, 1.62),
        (DEFAULT, 8, 1, 13.76, 1.29),
    ],
)
def test_glm_reads_the_gb_a_token_of_the_page_on_speed(glm, args, batch, drafts, tokens_a_step, counted):
    step = Step(batch, 8000, drafts, accepted=tokens_a_step / batch - 1)
    estimate = Traffic(glm, launch(args, ranks=4)).token_bytes(step) / 1e9
    assert estimate == pytest.approx(counted, rel=0.03)


@pytest.mark.parametrize(
    ("started", "step", "expected"),
    [
        # The head, the queries, the keys, the norm, and 10 tokens of cache.
        (launch(), Step(1, 10), 200_000 + 20_000 + 10_000 + 200 + 2000),
        (launch(), Step(4, 10), 230_200 / 4 + 2000),
        (launch(["--dtype=float32"]), Step(1, 0), 2 * 230_200),
        (launch(["--kv-cache-dtype", "fp8"]), Step(1, 10), 230_200 + 1000),
        # Two heads of keys cannot be cut in four.
        (launch(ranks=4), Step(1, 10), 50_000 + 5000 + 5000 + 200 + 1000),
        # A lone request passes the stages in turn, and several keep all of them at work.
        (launch(pipeline=2), Step(1, 0), 230_200),
        (launch(pipeline=2), Step(2, 10), 232_200 / 2),
        (launch(['--speculative-config={"method":"ngram"}']), Step(1, 0, 3, 1), 230_200 / 2),
    ],
)
def test_a_plain_model_reads_its_weights_once_for_a_batch(started, step, expected):
    assert Traffic(weights_of(LLAMA, LLAMA_SHAPES), started).token_bytes(step) == pytest.approx(expected)


@pytest.mark.parametrize(("batch", "share"), [(1, 1 / 4), (2, 7 / 16), (200, 1)])
def test_a_larger_batch_reads_more_of_the_experts(batch, share):
    config = LLAMA | {"num_experts": 4, "num_experts_per_tok": 1}
    traffic = Traffic(weights_of(config, LLAMA_SHAPES | EXPERT_SHAPES), launch())
    assert traffic.step_bytes(Step(batch, 0)) == pytest.approx(230_200 + share * 8000)


def test_another_model_that_drafts_is_read_once_with_the_head():
    drafter = weights_of(
        LLAMA, {"layers.0.mlp.up_proj.weight": (10, 100), "embed_tokens.weight": (1000, 100)}
    )
    traffic = Traffic(weights_of(LLAMA, LLAMA_SHAPES), launch(), drafter)
    assert traffic.step_bytes(Step(1, 0, drafts=3)) == 230_200 + 2000 + 200_000


@pytest.mark.parametrize(
    ("config", "shapes", "args", "reason"),
    [
        ({}, {}, ["--quantization", "fp8"], "--quantization fp8 changes the weights"),
        ({}, {}, ["--cpu-offload-gb", "4"], "--cpu-offload-gb may change"),
        ({}, {}, ['--speculative-config={"model":"/eagle"}'], "your own drafter"),
        ({"num_experts": 4}, {}, [], "names that are not known"),
        ({"num_experts": 4}, EXPERT_SHAPES, [], "how many experts a token takes"),
    ],
)
def test_what_cannot_be_told_is_not_guessed(config, shapes, args, reason):
    with pytest.raises(Unknown, match=reason):
        Traffic(weights_of(LLAMA | config, LLAMA_SHAPES | shapes), launch(args)).step_bytes(Step(1, 0, 1))


def test_the_survey_finds_the_bytes_that_the_check_of_an_artifact_finds(tmp_path):
    layout = Layout(tmp_path)
    report = check(synthesize(layout.artifact("id"), experts=4, mtp="exl3"))
    found = weights.survey(layout, "id", 4)
    text = [tensor["size"] for name, tensor in found["tensors"].items() if "visual" not in name]
    assert sum(text) / 4 == pytest.approx(report.rank_bytes + report.mtp_rank_bytes, abs=2)
    assert found["chat_template"]
