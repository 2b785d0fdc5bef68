"""The exllamav3 patches, on real releases."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.patches import releases
from tests.patches.support import snapshot, verdicts

pytestmark = pytest.mark.slow
BOTH = ("exllamav3-arm64", "exllamav3-lean-imports", "--machine", "aarch64")
EXT = "exllamav3/exllamav3_ext"


@pytest.fixture
def old(tmp_path):
    releases.tree("exllamav3-0.0.43").export(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.0.43", ["applies", "applies"]),
        ("1.0.0", ["conflict", "not-needed"]),
        ("1.4.9", ["conflict", "not-needed"]),
        ("1.6.5", ["not-needed", "not-needed"]),
    ],
)
def test_verdicts(version, expected):
    assert verdicts("check", releases.archive(f"exllamav3-{version}"), *BOTH) == expected


def test_only_arm_needs_the_stub(old):
    assert verdicts("check", old, "exllamav3-arm64", "--machine", "x86_64") == ["not-applicable"]
    assert verdicts("check", old, "exllamav3-arm64", "--machine", "arm64") == ["applies"]


def test_applied_whole_is_recognised_and_reverted_and_half_is_a_conflict(old, tmp_path_factory):
    before = snapshot(old)
    assert verdicts("apply", old, *BOTH) == ["applies", "applies"]
    copy = shutil.copytree(old / "exllamav3", tmp_path_factory.mktemp("no-record") / "exllamav3").parent
    assert verdicts("check", copy, *BOTH) == ["applied", "applied"]
    assert verdicts("revert", copy, *BOTH) == ["conflict", "conflict"]
    assert verdicts("revert", old, *BOTH) == ["applied", "applied"]
    assert snapshot(old) == before

    for path in (f"{EXT}/avx2_target.cpp", "exllamav3/__init__.py"):
        shutil.copy(old / path, copy / path)
    assert verdicts("check", copy, *BOTH) == ["conflict", "conflict"]


def test_a_release_that_matches_in_part_is_left_whole(tmp_path):
    releases.tree("exllamav3-1.0.0").export(tmp_path)
    before = snapshot(tmp_path)
    assert verdicts("apply", tmp_path, *BOTH)[0] == "conflict"
    assert snapshot(tmp_path) == before


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs g++-aarch64-linux-gnu")
def test_the_stub_compiles_for_aarch64_and_defines_what_the_headers_declare(old):
    torch = Path(importlib.util.find_spec("torch").origin).with_name("include")

    def compile_(source, *options):
        argv = [
            "aarch64-linux-gnu-g++",
            "-std=c++20",
            "-isystem",
            torch,
            *options,
            "-c",
            source,
            "-o",
            "out.o",
        ]
        return subprocess.run(argv, cwd=old / EXT, capture_output=True, text=True)

    assert "avx2" in compile_("avx2_target.cpp", "-Werror").stderr
    verdicts("apply", old, *BOTH)
    # That warning names any function whose signature is not the one in exllamav3's headers.
    done = compile_("arm64_no_x86.cpp", "-Wall", "-Wmissing-declarations", "-Werror")
    assert done.returncode == 0, done.stderr
    symbols = subprocess.check_output(["aarch64-linux-gnu-nm", "-C", old / EXT / "out.o"], text=True)
    assert {line.split(" T ")[1].partition("(")[0] for line in symbols.splitlines() if " T " in line} == {
        "is_avx2_supported",
        "is_avx512_supported",
        "bf16_add_inplace_avx512",
        *(
            name + kind
            for name in ("enable_fast_fp", "perform_cpu_reduce")
            for kind in ("", "_avx2", "_avx512")
        ),
    }
    assert not [
        path
        for path in (old / EXT).rglob("*.c[pu]*")
        if "immintrin" in path.read_text() and path.suffix != ".x86-disabled"
    ]


IMPORTS = """
import sys
from unittest.mock import MagicMock
# The CUDA extension cannot be built without a GPU's toolchain, and nothing here calls it.
sys.modules.update({"exllamav3.ext": MagicMock(), "flash_attn": None, "xformers": None})
from exllamav3.modules.quant import LinearEXL3
from exllamav3.modules.quant.exl3_lib.quantize import quantize_exl3
from exllamav3.model import Config
import exllamav3
print(exllamav3.__version__, LinearEXL3.__name__, quantize_exl3.__name__, Config.__name__)
"""


def test_lean_imports_keep_inference_and_the_encoder_without_flash_attn(old):
    def run():
        return subprocess.run([sys.executable, "-c", IMPORTS], cwd=old, capture_output=True, text=True)

    assert "flash_attn" in run().stderr.splitlines()[-1]
    verdicts("apply", old, "exllamav3-lean-imports")
    done = run()
    assert done.stdout.split() == ["0.0.43", "LinearEXL3", "quantize_exl3", "Config"], done.stderr
