"""GLM-5.3-Flash's launches on the gb10 stack, for a machine that lacks the controller's libraries.

tests/plugin/test_launch.py holds them to what a deploy starts.
"""

import os
import tomllib
from pathlib import Path

import torch

from sparkfleet.models import assumed, memory
from sparkfleet_runtime.plugin.launch import ARGUMENTS, drafting_arguments, in_eight_bits

PROJECT = Path(__file__).parents[2]
_ENGINE = tomllib.loads((PROJECT / "inventories/stacks/gb10.toml").read_text())["engine"]
# What a node gets from its release, the caller may have set up by hand.
_INHERITED = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_", "VLLM_", "TRITON_")


def arguments(eight_bits=True, drafting=True, loading=ARGUMENTS):
    """By default, the default launch."""
    words = list(in_eight_bits(loading) if eight_bits else loading)
    words += assumed("cuda").defaults
    words += _ENGINE["args"]
    words.append("--no-enable-flashinfer-autotune")
    if drafting:
        words += drafting_arguments()
    return words


def as_on_a_spark():
    """Arguments that keep this GPU to what a GB10 would choose by itself."""
    words = ["--additional-config", '{"decode_backend": "stock"}']
    if torch.cuda.get_device_capability()[0] != 12:
        words += ["--kv-cache-dtype", "fp8_ds_mla"]
        words += ["--attention-config", '{"sparse_mla_shard_q": false}']
    return words


def variables():
    inherited = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
    return memory.VARIABLES["cuda"] | _ENGINE["env"] | inherited
