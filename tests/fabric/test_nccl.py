import zipfile

import pytest

from sparkfleet.fabric.nccl import problems
from sparkfleet.packages import index
from sparkfleet.site.lock import read_lock
from sparkfleet.site.stack import find_stack
from sparkfleet_runtime.node.fabric import nccl
from tests.spark.planning import Plan


def messages(ring=True, **options):
    plan = Plan(lambda node, function, *args: function(None, *args), **options)
    return "\n".join({problem.message for problem in problems(plan.cluster, ring)})


@pytest.mark.slow
def test_the_locked_nccl_knows_every_variable_that_we_set(tmp_path):
    stack = find_stack("gb10")
    wheel = index.wheel(read_lock(stack)["nvidia-nccl-cu13"], index.Platform.of(stack))
    with zipfile.ZipFile(wheel) as archive:
        library = archive.extract("nvidia/nccl/lib/libnccl.so.2", tmp_path)
    others = ["NCCL_IB_HCA", "NCCL_IB_SUBNET_PREFIX_LEN", "NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY"]
    patched_only = "NCCL_SKIP_TREE_CONNECT"
    assert nccl.unknown(None, library, [*nccl.RDMA, *nccl.RING, *nccl.VLLM_NEEDS, *others, patched_only]) == [
        patched_only
    ]


def locking(folder, pin):
    (folder / "old.lock").write_text(f"{pin} --hash=sha256:{'0' * 64}\n")
    return find_stack("gb10").model_copy(update={"path": folder / "old.toml"})


def test_a_ring_refuses_a_lock_with_an_older_nccl(tmp_path):
    old = locking(tmp_path, "nvidia-nccl-cu13==2.29.7")
    assert "the stack old locks nvidia-nccl-cu13==2.29.7" in messages(stack=old)
    assert messages(stack=old, ring=False) == messages() == ""


def test_any_cabling_refuses_a_lock_that_is_too_old_for_vllm(tmp_path):
    old = locking(tmp_path, "nvidia-nccl-cu13==2.28.9")
    assert "vLLM on several nodes needs NCCL 2.29.7 or later" in messages(stack=old, ring=False, size=2)
    assert messages(stack=old, ring=False, size=1) == ""


def test_the_operator_s_build_must_be_there_and_know_vllm_s_functions_and_the_ring(tmp_path):
    library = tmp_path / "libnccl.so.2"
    assert "there is no library" in messages(nccl_library=library, ring=False)
    library.write_bytes(b"\0NCCL_RUNTIME_CONNECT\0")
    assert "does not know ncclCommSuspend and" in messages(nccl_library=library, ring=False, size=2)
    assert messages(nccl_library=library, ring=False, size=1) == ""
    library.write_bytes(b"\0NCCL_RUNTIME_CONNECT\0ncclCommSuspend\0ncclCommResume\0")
    assert messages(nccl_library=library, ring=False) == ""
    assert "does not know NCCL_IB_SUBNET_AWARE_ROUTING," in messages(nccl_library=library)


def test_a_library_that_a_recipe_s_variable_names_is_checked_too(tmp_path):
    library = tmp_path / "libnccl.so.2"
    library.write_bytes(b"\0ncclCommAbort\0")
    found = messages(engine_env={"VLLM_NCCL_SO_PATH": str(library)}, ring=False)
    assert "Build NCCL 2.29.7 or later, or leave out VLLM_NCCL_SO_PATH" in found
