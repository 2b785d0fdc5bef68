"""Building the fused kernels, which needs nvcc but no GPU."""

import ctypes
import re
import subprocess
from unittest.mock import patch

import pytest
import torch

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.experts.backends import choose
from sparkfleet_runtime.experts.fused import build, library
from sparkfleet_runtime.experts.fused.plan import SHAPES
from tests.experts import compiled

needs_nvcc = pytest.mark.skipif(build.find_nvcc() is None, reason="needs nvcc")
CUDA = torch.device("cuda")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    target = tmp_path_factory.mktemp("fused") / "kernels.so"
    with patch.object(build, "_nvcc", compiled.nvcc):
        return target, build.build(target, build.architectures("9.0;12.1a"), jobs=2)


@pytest.fixture
def install(monkeypatch):
    def at(target):
        monkeypatch.setattr(library, "path", lambda: target)
        monkeypatch.setattr(library, "load", library.load.__wrapped__)
        return target

    return at


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize("chip", ["sm_90", "sm_121a"])
def test_every_kernel_compiles_within_its_means(built, chip):
    """Dynamic shared memory is not in the report: a static_assert holds it under 99 KB."""
    kernels = [part for part in built[1].split("Compiling entry function")[1:] if f"for '{chip}'" in part]
    assert len(kernels) == len(SHAPES) + 8
    for report in kernels:
        assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= 160  # some addresses, but no sums
        assert sum(map(int, re.findall(r"(\d+) bytes smem", report))) <= 1024


@needs_nvcc
@pytest.mark.slow
def test_no_kernel_spills_registers_on_a_gb10(built):
    kernels = [part for part in built[1].split("Compiling entry function")[1:] if "for 'sm_121a'" in part]
    spills = [re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", part) for part in kernels]
    assert spills == [["0", "0", "0"]] * (len(SHAPES) + 8)


@needs_nvcc
@pytest.mark.slow
def test_auto_takes_fused_once_it_is_built(built, install):
    install(built[0])
    chosen = choose("auto", CUDA)
    assert (chosen.name, chosen.capturable) == ("fused", True)
    assert all(hasattr(library.load(), shape.symbol) for shape in SHAPES)
    assert [file.name for file in built[0].parent.iterdir()] == ["kernels.so"]


@needs_nvcc
@pytest.mark.slow
def test_a_launch_that_fails_is_reported(built, install):
    install(built[0])
    with pytest.raises(SparkfleetError, match=r"did not start: \w+"):
        library.launch("launch_activate", library.Call(), 0)  # a grid of no blocks, if there is a GPU


@needs_nvcc
@pytest.mark.slow
def test_python_and_cuda_lay_a_call_out_alike(tmp_path):
    facts = [
        f"offsetof(Call, {name}) == {getattr(library.Call, name).offset}" for name, _ in library.Call._fields_
    ]
    facts.append(f"sizeof(Call) == {ctypes.sizeof(library.Call)}")
    source = tmp_path / "layout.cu"
    source.write_text('#include "call.cuh"\n' + "".join(f"static_assert({fact});\n" for fact in facts))
    command = [build.find_nvcc(), "-std=c++20", "-ptx", f"-I{library.SOURCES}", source]
    subprocess.run(command, cwd=tmp_path, check=True)


@pytest.mark.parametrize(("content", "reason"), [(None, "are not built"), (b"cut short", "do not load")])
def test_a_missing_or_broken_library_is_an_obstacle(tmp_path, install, content, reason):
    target = install(tmp_path / "kernels.so")
    if content:
        target.write_bytes(content)
    with pytest.raises(SparkfleetError, match=reason):
        choose("fused", CUDA)


def test_a_changed_source_renames_the_library(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "SOURCES", tmp_path)
    names = set()
    for name, text in [("a.cu", "1"), ("a.cu", "2"), ("b.cuh", "3")]:
        (tmp_path / name).write_text(text)
        names.add(library.path.__wrapped__())
    assert len(names) == 3


def test_reads_architectures_as_torch_does():
    assert build.architectures(" 9.0+PTX;12.1A 12.0f ") == ["90", "121a", "120f"]


@pytest.mark.parametrize(
    ("variable", "value", "status", "message"),
    [
        ("TORCH_CUDA_ARCH_LIST", "8.6", 2, "9.0 or later"),
        ("TORCH_CUDA_ARCH_LIST", "Hopper", 2, "'Hopper'"),
        ("TORCH_CUDA_ARCH_LIST", " ", 2, "no GPU to build for"),
        ("MAX_JOBS", "0", 2, "MAX_JOBS is '0'"),
        ("CUDA_HOME", "/nowhere", 1, "no nvcc"),
        pytest.param("TORCH_CUDA_ARCH_LIST", "99.9", 1, "compute_999", marks=needs_nvcc),
    ],
)
def test_a_failed_build_says_why_and_leaves_nothing(
    tmp_path, install, monkeypatch, capsys, variable, value, status, message
):
    install(tmp_path / "kernels.so")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "12.1")
    monkeypatch.setenv(variable, value)
    assert build.main([]) == status
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_the_sources_travel_in_the_wheel_and_name_the_release():
    # Imported late, so that the GPU tests run without the controller.
    from sparkfleet.builds.runtime_wheel import runtime

    files = runtime().hashes
    sources = {f"sparkfleet_runtime/experts/fused/cuda/{source.name}" for source in library.SOURCES.iterdir()}
    assert sources
    assert sources <= set(files)
    assert not any(name.endswith(".so") for name in files)
