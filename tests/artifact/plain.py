"""A tiny model of no known family. Its weights are zeros under plausible names, for tests that run none."""

import json

from sparkfleet.synth.shards import Tensor, write_shard
from sparkfleet.synth.tokenizer import tokenizer_files

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128,
    "vocab_size": 320,
}
TENSOR_BYTES = 64 * 64 * 2
NAMES = [f"model.layers.{layer}.mlp.up_proj.weight" for layer in range(6)]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
OTHER_FORMATS = [
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "tf_model.h5",
    "flax_model.msgpack",
    "64-8bits.tflite",
    "rust_model.ot",
    "consolidated.safetensors",
    "onnx/config.json",
    "onnx/decoder_model.onnx",
    "original/consolidated.00.pth",
]


def write_tensors(path, names):
    write_shard(path, [Tensor(name, "BF16", (64, 64), lambda: bytes(TENSOR_BYTES)) for name in names])


def write_plain(folder, names=NAMES, sharded=True, tokenizer=True, **config):
    folder.mkdir(parents=True, exist_ok=True)
    files = {"config.json": CONFIG | config, **(tokenizer_files() if tokenizer else {})}
    if sharded:
        weight_map = {name: SHARDS[place % 2] for place, name in enumerate(names)}
        files["model.safetensors.index.json"] = {"weight_map": weight_map}
        for place, shard in enumerate(SHARDS):
            write_tensors(folder / shard, names[place::2])
    else:
        write_tensors(folder / "model.safetensors", names)
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents, indent=2))
    return folder


def add_other_formats(folder):
    for name in OTHER_FORMATS:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)


def write_huge(folder, size):
    """One sparse shard, which takes no disk and would take hours to hash."""
    write_plain(folder, sharded=False)
    header = json.dumps({"weight": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    return folder
