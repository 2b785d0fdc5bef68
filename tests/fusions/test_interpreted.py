"""FlagGems' real kernels, under Triton's interpreter."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from sparkfleet_runtime.fusions import decode

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("FLAGGEMS_SOURCE"), reason="FLAGGEMS_SOURCE names no checkout"),
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs `pip install triton==3.7.1`"),
]


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_the_real_kernels_are_verified(architecture, tmp_path):
    decode.tiny(architecture).save_pretrained(tmp_path)
    argv = [sys.executable, "-m", "sparkfleet_runtime.fusions", "verify", "--interpret", "--json"]
    done = subprocess.run([*argv, "--model", tmp_path], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["state"], report["speed_ratio"]) == (0, "verified", None), report
    assert (report["launches"]["rope"], report["launches"]["add_rmsnorm"]) == (4, 4)
