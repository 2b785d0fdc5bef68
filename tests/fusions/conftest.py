import sys
from types import SimpleNamespace

import pytest

from sparkfleet_runtime import fusions
from sparkfleet_runtime.fusions import flaggems
from tests.fusions import standins


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Stand-in kernels and a Triton with a CPU backend. `checkout(rope=text)` swaps a kernel."""
    import torch

    from sparkfleet_runtime.fusions import guards

    def write(rope=standins.ROPE, rmsnorm=standins.RMSNORM, add_rmsnorm=standins.ADD_RMSNORM):
        names = ("patch_qwen3_rope", "patch_qwen3_rmsnorm", "fused_add_rms_norm")
        kernels = zip(names, (rope, rmsnorm, add_rmsnorm), strict=True)
        files = standins.FLAGGEMS | {f"{standins.FUSED}/{name}.py": text for name, text in kernels}
        standins.write(tmp_path / "src", files)

    write()
    monkeypatch.setenv("FLAGGEMS_SOURCE", str(tmp_path))
    monkeypatch.setenv("TRITON_CPU_BACKEND", "0")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setitem(sys.modules, "triton.backends", SimpleNamespace(backends={"cpu": None}))
    guards.launches.clear()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, threads mostly wait for each other
    yield write
    torch.set_num_threads(threads)
    fusions.disable()
    flaggems.load.cache_clear()
