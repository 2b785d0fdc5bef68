"""Pretrained models. The hosts have no route out, so a mock Hub offers them GPT-2."""

import sys
from contextlib import contextmanager
from pathlib import Path

from sparkfleet.sandbox import wiring
from tests.sync import mock_hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def download():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(GPT2, revision=REVISION, allow_patterns=FILES))


@contextmanager
def hub(lab, snapshot, folder):
    """Yields the settings that name the model there."""
    repository = folder / "repository"
    (repository / "onnx").mkdir(parents=True)
    for name in FILES:
        (repository / name).symlink_to(snapshot / name)
    for name in OTHER_FORMATS:
        (repository / name).write_text(name)

    arguments = (wiring.CONTROLLER_ADDRESS, repository, folder / "requests", GPT2, REVISION)
    with lab.popen(sys.executable, mock_hub.__file__, *arguments) as server:
        yield {
            "model": f"hf://{GPT2}",
            "model_revision": REVISION,
            "hub_endpoint": server.stdout.readline().strip(),
            "hub_token": mock_hub.TOKEN,
        }
