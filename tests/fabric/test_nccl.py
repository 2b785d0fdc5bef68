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
    assert nccl.unknown(None, library, [*nccl.RDMA, *nccl.RING, *others, patched_only]) == [patched_only]


def test_a_ring_refuses_a_lock_with_an_older_nccl(tmp_path):
    (tmp_path / "old.lock").write_text(f"nvidia-nccl-cu13==2.28.9 --hash=sha256:{'0' * 64}\n")
    old = find_stack("gb10").model_copy(update={"path": tmp_path / "old.toml"})
    assert "the stack old locks nvidia-nccl-cu13==2.28.9" in messages(stack=old)
    assert messages(stack=old, ring=False) == messages() == ""


def test_the_operator_s_build_must_be_there_and_know_the_ring(tmp_path):
    library = tmp_path / "libnccl.so.2"
    assert "there is no library" in messages(nccl_library=library, ring=False)
    library.write_bytes(b"\0NCCL_RUNTIME_CONNECT\0")
    assert messages(nccl_library=library, ring=False) == ""
    assert "does not know NCCL_IB_SUBNET_AWARE_ROUTING," in messages(nccl_library=library)
