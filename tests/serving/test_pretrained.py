"""GPT-2's pretrained weights on real vLLM at TP4. The hosts have no route out, so a mock Hub offers them."""

import json
import re
import sys
from pathlib import Path

import pytest

from sparkfleet.sandbox import wiring
from tests.serving.fleet import HOSTS, Fleet
from tests.sync import mock_hub

GPT2, REVISION = "openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e"
FILES = [
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]
# The repository has these too. Only their names matter.
OTHER_FORMATS = [
    "64-8bits.tflite",
    "flax_model.msgpack",
    "onnx/config.json",
    "pytorch_model.bin",
    "tf_model.h5",
]
PROMPTS = ["The capital of France is", "Alan Turing theorized that computers would one day", "1, 2, 3, 4,"]
TOKENS = 16


@pytest.fixture(scope="module")
def snapshot():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(GPT2, revision=REVISION, allow_patterns=FILES))


@pytest.fixture(scope="module")
def fleet(new_module_lab, snapshot, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    repository = folder / "repository"
    (repository / "onnx").mkdir(parents=True)
    for name in FILES:
        (repository / name).symlink_to(snapshot / name)
    for name in OTHER_FORMATS:
        (repository / name).write_text(name)

    fleet = Fleet(new_module_lab(wheels=True))
    hub = (mock_hub.__file__, wiring.CONTROLLER_ADDRESS, repository, folder / "requests", GPT2, REVISION)
    with fleet.lab.popen(sys.executable, *hub) as server:
        fleet.use(model=f"hf://{GPT2}", model_revision=REVISION)
        fleet.use(hub_endpoint=server.stdout.readline().strip(), hub_token=mock_hub.TOKEN)
        fleet.first = fleet.deploy("serve").stdout
    return fleet


def test_greedy_tokens_are_those_of_transformers(fleet, snapshot):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(snapshot)
    model = AutoModelForCausalLM.from_pretrained(snapshot, dtype=torch.float32)
    request = {"model": GPT2, "prompt": PROMPTS, "max_tokens": TOKENS, "temperature": 0}
    reply = fleet.request(request | {"return_token_ids": True}, timeout=300)
    for prompt, choice in zip(PROMPTS, reply["choices"], strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        generated = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
        expected = generated[0, inputs["input_ids"].shape[1] :].tolist()
        assert choice["token_ids"] == expected
        assert choice["text"] == tokenizer.decode(expected)


def test_the_printed_curl_line_works_without_a_chat_template(fleet):
    (curl,) = re.findall(r"^ +(curl .*)$", fleet.first, re.MULTILINE)
    reply = json.loads(fleet.lab.on("spark-1", curl).stdout)
    assert reply["model"] == GPT2
    assert reply["choices"][0]["text"]


def test_its_own_first_layers_were_checked_and_the_plugin_is_left_out(fleet):
    assert "engine passed" in fleet.first
    assert not any("sparkfleet" in word or "glm" in word for word in fleet.state()["current"]["args"])


def test_only_what_vllm_loads_is_on_the_nodes(fleet):
    folder = f"{fleet.root}/artifacts/{fleet.state()['current']['artifact']}"
    for host in HOSTS:
        assert fleet.lab.on(host, "ls", folder).stdout.split() == FILES


def test_a_rerun_and_the_status_need_no_hub(fleet):
    assert "No changes." in fleet.deploy("serve").stdout
    assert "endpoint: healthy" in fleet.deploy("status").stdout


def test_an_upgrade_from_a_folder_of_the_same_files_is_proved(fleet, snapshot):
    before = fleet.state()["current"]
    folder = f"--data=sparkfleet_model={snapshot}"
    upgraded = fleet.deploy("upgrade", folder, engine_args="--max-model-len 256")
    assert "+args += --max-model-len 256" in upgraded.stdout
    assert "Logprobs are within" in upgraded.stdout
    after = fleet.state()["current"]
    assert (after["artifact"], after["served_name"]) == (before["artifact"], GPT2)
    assert fleet.request({"model": GPT2, "prompt": "Hi", "max_tokens": 1}, timeout=60)
