"""What decides whether, and how, something is compiled."""

import dataclasses
import os
import shutil
import subprocess
import sys

import pytest

from sparkfleet.builds import runtime_wheel
from sparkfleet.builds.recipe import Recipe
from sparkfleet.site.stack import load_stack
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.builds import compilers, release_record, stamps
from sparkfleet_runtime.node.builds.compilers import GIB
from sparkfleet_runtime.node.layout import Layout
from tests.last_release.stored import unpack
from tests.patches import releases
from tests.sources.repositories import PROJECT
from tests.sources.tiny import write_stack, write_wheel

EDIT = {"path": "x.py", "before": None, "after": "0" * 64, "content": "", "mode": 0o644}


@pytest.mark.parametrize(("free_gib", "jobs"), [(8, 1), (25, 3), (119, 19), (500, 20)])
def test_jobs_fit_the_free_memory_and_the_cores(free_gib, jobs):
    assert compilers.job_count(free_gib * GIB, 20, 6) == jobs


def test_no_build_starts_beside_a_model_that_leaves_no_room():
    with pytest.raises(SparkfleetError, match=r"Only 7\.0 GiB .* deploys/stop\.py"):
        compilers.job_count(7 * GIB, 20, 6)


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "cache"))

    def make(edits=None, tables="", **versions):
        versions = {"exllamav3": "1.0", "torch": "1.0", "vllm": "1.0"} | versions
        wheels = [write_wheel(tmp_path, name, version, {}) for name, version in versions.items()]
        return Recipe(load_stack(write_stack(tmp_path, wheels, device="cuda", tables=tables)), edits or {})

    return make


@pytest.mark.parametrize(
    ("change", "recompiles"),
    [
        ({"vllm": "2.0"}, False),
        ({"edits": {"vllm": [EDIT]}}, False),
        ({"torch": "2.0"}, True),
        ({"exllamav3": "2.0"}, True),
        ({"edits": {"exllamav3": [EDIT]}}, True),
        ({"tables": '[cuda]\narch = "12.0"'}, True),
    ],
)
def test_the_extension_is_reused_while_its_own_inputs_stand(recipe, change, recompiles):
    before = recipe()
    release, products = before.id, before.products
    after = recipe(**change)
    assert after.id != release
    assert (after.products["exllamav3"] != products["exllamav3"]) == recompiles


@pytest.mark.parametrize(("lacks", "backend"), [(False, "exllamav3"), (True, "fused")])
def test_an_unchecked_rank_takes_a_backend_that_its_release_has(tmp_path, lacks, backend):
    layout = Layout(unpack("node.tar.gz", tmp_path) / "opt/sparkfleet")
    launch = state.read(layout)["current"] | {"device": "cuda", "backend": "auto"}
    folder = layout.release(launch["release"])
    if lacks:
        release_record.write(folder, release_record.read(folder) | {"lacks_extension": True})
    assert stamps.backend(layout, launch) == backend


def test_a_release_is_named_after_the_runtime_that_it_holds_which_lacks_the_agent(recipe, monkeypatch):
    real = runtime_wheel.runtime()
    assert not [path for path in real.files if path.startswith("sparkfleet_runtime/node/")]
    assert not [path for path, text in real.files.items() if b"from sparkfleet_runtime.node" in text]
    before = recipe().id
    edited = dataclasses.replace(real, files=real.files | {"sparkfleet_runtime/errors.py": b""})
    monkeypatch.setattr("sparkfleet.builds.recipe.runtime", lambda: edited)
    assert recipe().id != before


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ninja"), reason="needs ninja-build")
@pytest.mark.parametrize("version", ["0.0.43", "1.6.5"])
def test_exllamav3s_own_loader_builds_the_extension_and_then_finds_it(tmp_path, version):
    """The real loader and torch's real builder. One small C++ file stands for an hour of CUDA."""
    site, work = tmp_path / "site", tmp_path / "work"
    releases.tree(f"exllamav3-{version}").export(site)
    sources = site / "exllamav3/exllamav3_ext"
    shutil.rmtree(sources)
    for folder in (sources, work):
        folder.mkdir()
    (sources / "unit.cpp").write_text(
        PROJECT["native.c"].replace("native", "exllamav3_ext").replace("EXTRA", "1")
    )

    def python(code, **variables):
        variables |= {"PYTHONPATH": str(site), "TORCH_CUDA_ARCH_LIST": "12.1a"}
        argv = [sys.executable, "-c", code, work]
        return subprocess.check_output(argv, env=os.environ | variables, text=True)

    assert "[2/2]" in python(compilers.EXLLAMAV3_BUILD)  # the counter that is shown as progress
    shutil.move(work / "exllamav3_ext.so", site)
    shutil.rmtree(work)
    answer = "print(sys.modules['exllamav3.ext'].exllamav3_ext.answer)"
    assert python(compilers.EXLLAMAV3_BUILD + answer, PATH="").split() == ["101"]
