"""From a model's source to the launch, or to a refusal. One folder of this machine stands for each node."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from sparkfleet import artifacts
from sparkfleet.cluster.across_hosts import NO_AUTOTUNE
from sparkfleet.cluster.values import KnownDrafter, StagedArtifact
from sparkfleet.release.plan import Note
from sparkfleet.site.stack import load_stack
from sparkfleet.synth import synthesize
from sparkfleet_runtime.node.artifacts import origins, survey
from sparkfleet_runtime.node.artifacts.manifest import identify
from sparkfleet_runtime.node.layout import MARK
from sparkfleet_runtime.plugin.launch import ARGUMENTS
from tests.artifact.plain import SHARDS, add_other_formats, write_plain
from tests.artifact.support import INDEX, SMALL, as_cached, editing, rename_tensors
from tests.models.planning import USUAL_LINES, notes, stack_with
from tests.sandbox.lab import PROJECT
from tests.sources.tiny import write_stack, write_wheel
from tests.sync import mock_hub
from tests.sync.support import hashes

OWN_CODE = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
# As the stack `gb10` had them when only GLM could be served.
OLD_ARGUMENTS = """\
    "--kv-cache-dtype", "fp8",
    "--max-model-len", "262144",
    "--max-num-batched-tokens", "2048",
    "--language-model-only",
    "--reasoning-parser", "glm45",
    "--tool-call-parser", "glm47",
    "--enable-auto-tool-choice",
"""


@contextmanager
def hub(folder):
    """Yields the settings that name `folder` on a mock Hub, and a function that lists the files it sent."""
    log = folder.with_name("requests")
    command = [sys.executable, mock_hub.__file__, "127.0.0.1", folder, log]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        settings = {
            "model": f"hf://{mock_hub.REPOSITORY}",
            "model_revision": mock_hub.REVISION,
            "hub_endpoint": server.stdout.readline().strip(),
            "hub_token": mock_hub.TOKEN,
        }
        yield settings, lambda: {json.loads(line)["file"] for line in log.read_text().splitlines()} - {None}


def warnings(planned):
    """The notes on the model's files."""
    return "\n".join(line for line in notes(planned).splitlines() if line.startswith("/"))


@pytest.fixture
def old_stack(tmp_path):
    return stack_with(tmp_path, OLD_ARGUMENTS + USUAL_LINES)


def test_a_plain_model_is_launched_without_the_plugin_or_glms_flags(plan, tmp_path):
    planned = plan(write_plain(tmp_path / "llama"), engine_args="--max-model-len 100")
    assert planned.problems == ""
    assert planned.launch["served_name"] == "llama"
    stack = planned.cluster.stack.engine.args
    memory = ["--gpu-memory-utilization", "0.75", "--kv-cache-memory-bytes", "16G"]
    own = ["--max-model-len", "100"]
    assert planned.launch["args"] == ["--max-model-len", "auto", *memory, *stack, *own, NO_AUTOTUNE]
    assert not any("glm" in word or "fp8" in word for word in stack)
    assert plan(tmp_path / "llama", served_name="mine").launch["served_name"] == "mine"


def test_a_deploy_that_lists_only_the_sync_still_knows_the_model(plan, tmp_path):
    planned = plan(write_plain(tmp_path / "llama"), roles=[artifacts.sync])
    assert planned.launch["served_name"] == "llama"


@pytest.mark.parametrize("model", [None, "/path/to/GLM-5.3-Flash-EXL3"])
def test_hosts_are_prepared_without_a_model_but_nothing_is_synced(plan, model):
    planned = plan(model, roles=[artifacts.model])
    assert planned.problems == "" and planned.model.assumed
    assert "no usable model" in planned.items(Note)[0].text
    assert ("no such folder" if model else "Set sparkfleet_model") in planned.of(artifacts.sync).problems


def test_a_bare_repository_gets_a_word_of_the_hub(plan):
    assert "write hf://openai-community/gpt2, and its commit" in plan("openai-community/gpt2").problems


@pytest.mark.parametrize("host", ["", "spark-2:"])
def test_a_repositorys_folder_in_the_cache_is_a_source(plan, tmp_path, host):
    snapshot = as_cached(write_plain(tmp_path / "llama"))
    planned = plan(f"{host}{snapshot.parents[1]}")
    assert (planned.problems, planned.launch["served_name"]) == ("", "org/name")
    assert planned.changes()[-1].endswith(str(snapshot))


def test_a_repositorys_folder_is_a_copy_and_one_that_has_nothing_is_named(plan, tmp_path):
    folder = write_plain(tmp_path / "repository")
    cached = as_cached(shutil.copytree(folder, tmp_path / "llama")).parents[1]
    with hub(folder) as (settings, sent):
        planned = plan(**settings, model_copies=[str(cached), "~/typo"])
    assert planned.changes()[0].startswith(f"verify and reuse {len(hashes(folder))} files")
    assert sent() == set()
    assert f"{tmp_path}/typo, in sparkfleet_model_copies, has no file" in notes(planned)
    assert str(cached) not in notes(planned)


def test_the_plan_names_what_is_left_out_and_a_missing_chat_template(plan, tmp_path):
    model = write_plain(tmp_path / "llama")
    for name in ("token.txt", "model.gguf"):
        (model / name).write_text("x")
    assert "left out model.gguf, token.txt." in notes(plan(model))
    assert "no chat template" in warnings(plan(model))
    assert warnings(plan(model, model_include="*", engine_args="--chat-template /etc/chat.jinja")) == ""


def test_a_hub_artifact_goes_without_weights_that_no_index_names(plan, tmp_path):
    folder = synthesize(tmp_path / "repository", **SMALL)
    (folder / "original").mkdir()
    for name in ("original/model.safetensors", "model.gguf", "CITATION.cff"):
        (folder / name).write_text(name)
    with hub(folder) as (settings, _):
        assert "left out model.gguf, original/." in notes(plan(**settings))


def test_no_error_shows_the_hubs_token_or_one_in_a_mirrors_url(plan, tmp_path):
    with hub(write_plain(tmp_path / "repository")) as (settings, _):
        settings["hub_endpoint"] += "/t/aB3dE5gH7jK9mN1pQ"
        problems = plan(**settings | {"hub_token": "hf_wrong-token"}).problems
    assert "sparkfleet_hub_token" in problems
    assert "hf_wrong" not in problems and "aB3dE5" not in problems


def test_looking_at_a_model_hashes_nothing(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "sha256", lambda path: pytest.fail(f"hashed {path}"))
    assert plan(write_plain(tmp_path / "llama"), roles=[artifacts.model]).model.served_name == "llama"


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": None}, "names no model_type"),
        ({"num_attention_heads": "9"}, "num_attention_heads as '9'"),
        ({"num_hidden_layers": 6.0}, "num_hidden_layers as 6.0"),
        ({"architectures": ["BertForMaskedLM"]}, "generates no text"),
        ({"tokenizer": False}, "no tokenizer"),
    ],
)
def test_refusals(plan, tmp_path, config, reason):
    planned = plan(write_plain(tmp_path / "model", **config))
    assert reason in planned.problems
    assert planned.changes() == []


@pytest.mark.parametrize("name", ["config.json", INDEX, "tokenizer_config.json"])
def test_a_file_that_vllm_could_not_read_is_refused_before_the_copy(plan, tmp_path, name):
    model = write_plain(tmp_path / "model")
    text = (model / name).read_text()
    (model / name).write_text(text, newline="\r\n")
    assert plan(model).problems == ""
    (model / name).write_text(text, encoding="utf-8-sig")
    assert f"{name}: starts with a byte order mark" in plan(model).problems


def test_a_byte_order_mark_is_refused_in_an_exl3_artifact_too(plan, tmp_path):
    config = synthesize(tmp_path / "model", **SMALL) / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert "config.json: starts with a byte order mark" in plan(config.parent).problems


@pytest.fixture
def small_stack(tmp_path, monkeypatch):
    """Its vLLM has classes of its own for one model, in tables of the real one's form."""
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "cache"))
    tables = {
        "vllm/transformers_utils/config.py": 'CONFIGS = dict(\n    known="KnownConfig",\n)\n',
        "vllm/model_executor/models/registry.py": 'MODELS = {"KnownForCausalLM": ("known", "Known")}\n',
    }
    return load_stack(
        write_stack(tmp_path / "stack", [write_wheel(tmp_path / "stack", "vllm", "1.0", tables)])
    )


def test_remote_code_must_be_allowed(plan, tmp_path, small_stack):
    model = write_plain(tmp_path / "model", model_type="novel", auto_map=OWN_CODE)
    refused = plan(model, stack=small_stack)
    assert "'novel'" in refused.problems and "sparkfleet_trust_remote_code" in refused.problems
    for allowing in ({"trust_remote_code": True}, {"engine_args": "--trust_remote_code"}):
        allowed = plan(model, stack=small_stack, **allowing)
        assert allowed.problems == ""
        assert "--trust-remote-code" in " ".join(allowed.launch["args"]).replace("_", "-")


def test_code_that_vllm_has_a_class_for_needs_no_trust(plan, tmp_path, small_stack):
    config = {"model_type": "known", "auto_map": OWN_CODE}
    model = write_plain(tmp_path / "model", architectures=["KnownForCausalLM"], **config)
    planned = plan(model, stack=small_stack)
    assert planned.problems == "" and "--trust-remote-code" not in planned.launch["args"]

    with editing(model / "tokenizer_config.json") as tokenizer:
        tokenizer |= {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    assert "the tokenizer 'OwnTokenizer'" in plan(model, stack=small_stack).problems
    write_plain(model, architectures=["NovelForCausalLM"], **config)
    assert "the architecture 'NovelForCausalLM'" in plan(model, stack=small_stack).problems


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "architecture", "needed"),
    [("phi3", "Phi3ForCausalLM", False), ("chatglm", "ChatGLMModel", False), ("novel", "Novel", True)],
)
def test_remote_code_against_the_real_tables(plan, tmp_path, model_type, architecture, needed):
    model = write_plain(
        tmp_path / "m", model_type=model_type, architectures=[architecture], auto_map=OWN_CODE
    )
    planned = plan(model, stack=load_stack(PROJECT / "inventories/stacks/sandbox.toml"))
    assert ("remote code" in planned.problems) == needed


def test_a_stack_with_glms_flags_serves_glm_and_refuses_other_models(plan, tmp_path, old_stack):
    planned = plan(synthesize(tmp_path / "glm", **SMALL), stack=old_stack)
    assert planned.problems == ""
    # So a flag that its owner has taken out stays out.
    assert planned.launch["args"] == [*ARGUMENTS, *old_stack.engine.args, NO_AUTOTUNE]
    problems = plan(write_plain(tmp_path / "llama"), stack=old_stack).problems
    assert str(old_stack.path) in problems
    assert all(flag in problems for flag in OLD_ARGUMENTS.split('"') if flag.startswith("--"))


def test_a_drafter_needs_no_tokenizer_and_is_known_before_the_sync(plan, tmp_path):
    model = synthesize(tmp_path / "glm", **SMALL)
    drafter = write_plain(tmp_path / "drafter", tokenizer=False, sharded=False, block_size=8)
    planned = plan(model, roles=[artifacts.model], drafter=str(drafter))
    known = planned.run.find(KnownDrafter, planned.cluster)
    assert known.config["block_size"] == 8
    assert known.identify() == identify(survey.survey(str(drafter), None)["files"])
    planned.of(artifacts.sync)
    assert (planned.problems, warnings(planned)) == ("", "")
    assert "verify and complete the drafter drafter" in planned.changes()[-1]


def test_a_bad_drafter_is_refused_by_its_setting(plan, tmp_path):
    model = synthesize(tmp_path / "glm", **SMALL)
    for drafter, reason in {
        tmp_path / "nothing": "no such folder",
        model: "set sparkfleet_drafter to mtp",
        write_plain(tmp_path / "odd", num_attention_heads=9): "9 attention heads",
    }.items():
        problems = plan(model, drafter=str(drafter)).problems
        assert problems.startswith("sparkfleet_drafter") and reason in problems


def test_a_hub_drafter_is_planned_beside_a_folder(plan, tmp_path):
    model = synthesize(tmp_path / "glm", **SMALL)
    with hub(write_plain(tmp_path / "repository", tokenizer=False, sharded=False)) as (settings, sent):
        settings["drafter"] = settings.pop("model")
        settings["drafter_revision"] = settings.pop("model_revision")
        planned = plan(model, **settings)
    assert planned.problems == ""
    assert planned.changes()[-1].endswith(f"from {settings['drafter']}@{mock_hub.REVISION}")
    assert sent() == {"config.json"}


def test_a_hub_model_is_known_from_its_small_files(plan, layout, tmp_path):
    folder = write_plain(tmp_path / "repository")
    needed = len(hashes(folder))
    add_other_formats(folder)
    with hub(folder) as (settings, sent):
        planned = plan(**settings)
    assert planned.problems == ""
    assert planned.launch["served_name"] == mock_hub.REPOSITORY
    assert planned.model.weight_bytes == sum((folder / shard).stat().st_size for shard in SHARDS)
    assert planned.changes()[0].startswith(f"download {needed} files")
    assert sent() == {path.name for path in folder.glob("*.json")} - {"pytorch_model.bin.index.json"}
    assert not layout.root.exists()


@pytest.mark.parametrize("mtp", ["bf16", "exl3", None])
def test_the_mtp_layer_of_a_hub_artifact_is_known_from_its_index(plan, tmp_path, mtp):
    with hub(synthesize(tmp_path / "repository", "unsliced", mtp=mtp, **SMALL)) as (settings, _):
        model = plan(**settings).model
    assert (model.exl3, model.mtp_experts) == (True, mtp)


def stock_conversion(folder):
    root = synthesize(folder, "unsliced", **SMALL)
    rename_tensors(root, lambda name: name.replace("lm_head.weight", "lm_head.trellis"))


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda folder: write_plain(folder, num_attention_heads=9, num_hidden_layers=3), "9 attention heads"),
        (lambda folder: (write_plain(folder) / SHARDS[0]).unlink(), f"{SHARDS[0]}: the file is missing"),
        (lambda folder: (write_plain(folder) / "config.json").unlink(), "config.json: the file is missing"),
        (lambda folder: (write_plain(folder, sharded=False) / "model.safetensors").unlink(), "no weights"),
        (stock_conversion, "stock ExLlamaV3"),
    ],
)
def test_a_hub_model_is_refused_in_the_plan(plan, tmp_path, write, reason):
    write(tmp_path / "repository")
    with hub(tmp_path / "repository") as (settings, sent):
        assert reason in plan(**settings).problems
    assert not any(name.endswith(".safetensors") for name in sent())


def test_a_hub_note_without_a_summary_is_completed_from_the_nodes_copy(plan, layout, tmp_path):
    folder = synthesize(tmp_path / "repository", mtp="bf16", **SMALL)
    files = {path: [(folder / path).stat().st_size, digest] for path, digest in hashes(folder).items()}
    (shutil.copytree(folder, layout.artifact(identify(files))) / MARK).touch()
    with hub(folder) as (settings, _):
        name = f"{settings['model']}@{settings['model_revision']}"
        origins.remember(layout, name, {"version": 1, "files": files, "rank_bytes": 1, "warnings": []})
        planned = plan(**settings)
    assert (planned.problems, planned.model.mtp_experts) == ("", "bf16")
    assert planned.run.find(StagedArtifact, planned.cluster).identify() == identify(files)
    assert not folder.with_name("requests").exists()
