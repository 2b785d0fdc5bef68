"""Pretrained models. The hosts have no route out, so a mock Hub offers them GPT-2."""

import shutil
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

# SmolLM2 was not trained on tools, but follows two examples.
TEMPLATE_WITH_TOOLS = """\
{% for city in ["Rome", "Lima"] if tools %}<|im_start|>user
What is the weather in {{ city }} right now? Use the tool.<|im_end|>
<|im_start|>assistant
<tool_call>
{"name": "{{ tools[0].function.name }}", "arguments": {"city": "{{ city }}"}}
</tool_call><|im_end|>
{% endfor %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ "" }}"""


def smol_with_tools(folder):
    from huggingface_hub import snapshot_download

    shutil.copytree(snapshot_download(SMOL, allow_patterns=FILES), folder, ignore=only_our_files)
    (folder / "chat_template.jinja").write_text(TEMPLATE_WITH_TOOLS)
    return folder


def only_our_files(folder, names):
    return set(names) - set(FILES)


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
