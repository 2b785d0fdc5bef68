"""The three bundled patches for GLM-5.3-Flash on a GB10, on real releases.

The patched code runs here with stand-ins for the GPU. tests/gpu/test_patches.py runs it on one.
"""

import ast
from types import SimpleNamespace

import pytest
import torch

from sparkfleet.models import glm
from sparkfleet.patches.kinds.catalog import Bundled
from sparkfleet.patches.planning.planner import plan_series
from sparkfleet.site.stack import find_stack
from tests.patches import releases
from tests.patches.support import make_tree, snapshot, verdicts

pytestmark = pytest.mark.slow

PDL, FILL, BOUNDS = glm.PATCHES
FILES = {
    PDL: "vllm/platforms/cuda.py",
    FILL: "vllm/models/glm5next/nvidia/sparse_indexer.py",
    BOUNDS: "vllm/models/glm5next/nvidia/ops/kpool_compress.py",
}
WITH_GLM = ["0.33.0", "0.35.0"]


def plan(version, *names):
    return plan_series(releases.tree(f"vllm-{version}"), list(map(Bundled, names)), "aarch64")


def before_and_after(version, name):
    edit = plan(version, name).changes[FILES[name]]
    return ast.parse(edit.before.content), ast.parse(edit.after.content)


def execute(statements, **names):
    exec(compile(ast.Module(statements, []), "vllm", "exec"), names)
    return names


def function(module, name, **names):
    (node,) = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == name]
    node.decorator_list = []
    return execute([node], **names)[name]


def real_files():
    return {path: releases.tree("vllm-0.35.0").text(path) for path in FILES.values()}


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.21.0", ["not-applicable"] * 3),
        ("0.25.1", ["applies", "not-applicable", "not-applicable"]),
        ("0.33.0", ["applies"] * 3),
        ("0.34.0", ["applies"] * 3),
        ("0.35.0", ["applies"] * 3),
        ("0.36.0", ["applies"] * 3),
    ],
)
def test_verdicts_on_releases(version, expected):
    assert [outcome.verdict for outcome in plan(version, *glm.PATCHES).outcomes] == expected


def test_the_stack_for_sparks_has_them():
    assert set(glm.PATCHES) <= {patch.name for patch in find_stack("gb10").patches}


def test_a_tree_that_has_them_is_left_alone(tmp_path):
    first = make_tree(tmp_path / "first", real_files())
    assert verdicts("apply", first, *glm.PATCHES) == ["applies"] * 3
    # A copy has no journal, so the patches must know their own work.
    second = make_tree(tmp_path / "second", {path: (first / path).read_bytes() for path in FILES.values()})
    assert verdicts("apply", second, *glm.PATCHES) == ["applied"] * 3
    assert snapshot(second, state=False) == snapshot(first, state=False)


ALLOCATION = "pool_topk = torch.empty(\n                (num_rows, select_k),"


@pytest.mark.parametrize(
    ("name", "changes", "verdict"),
    [
        (PDL, {"return major >= 9": "return major in (9, 10)"}, "not-needed"),
        (PDL, {"return major >= 9": "return major >= 9 and envs.VLLM_USE_PDL"}, "conflict"),
        (PDL, {"major, _ = torch.cuda": "_, major = torch.cuda"}, "conflict"),
        (PDL, {"is_arch_support_pdl": "supports_pdl"}, "conflict"),
        (
            FILL,
            {"topk = torch.empty(": "topk = torch.full(", "select_k), d": "select_k), -1, d"},
            "not-needed",
        ),
        (FILL, {"topk = torch.empty(": "topk = torch.full(", "select_k), d": "select_k), 0, d"}, "conflict"),
        (FILL, {ALLOCATION: ALLOCATION.replace("empty", "full") + " -1,"}, "applies"),
        (FILL, {ALLOCATION: ALLOCATION.replace("torch.empty", "workspace.take")}, "conflict"),
        (FILL, {"pool_topk": "chosen_pools"}, "conflict"),
        (BOUNDS, {"where(pid >= 0,": "where((pid >= 0) & (pid < pool_len),"}, "not-needed"),
        (BOUNDS, {"where(pid >= 0,": "where(pid != -1,"}, "conflict"),
        (BOUNDS, {"pool_len = seq_len // POOL_SIZE": "pool_len = seq_len"}, "conflict"),
        (BOUNDS, {"_expand_pools_and_append_tail_kernel": "_expand"}, "conflict"),
    ],
)
def test_a_release_that_has_moved_on(tmp_path, name, changes, verdict):
    files = real_files()
    for old, new in changes.items():
        assert old in files[FILES[name]]
        files[FILES[name]] = files[FILES[name]].replace(old, new)
    assert verdicts("check", make_tree(tmp_path, files), name) == [verdict]


@pytest.mark.parametrize("name", [FILL, BOUNDS])
def test_a_file_that_has_moved_is_a_conflict(tmp_path, name):
    files = real_files()
    files["vllm/models/glm5next/common/moved.py"] = files.pop(FILES[name])
    assert verdicts("check", make_tree(tmp_path, files), name) == ["conflict"]


@pytest.mark.parametrize("version", ["0.25.1", *WITH_GLM])
def test_only_sm12x_loses_pdl(version):
    def majors_with_pdl(module):
        cuda = SimpleNamespace(current_device=lambda: 0)
        gate = function(module, "is_arch_support_pdl", torch=SimpleNamespace(cuda=cuda))
        found = []
        for major in range(8, 14):
            cuda.get_device_capability = lambda device, major=major: (major, 1)
            if gate(None):
                found.append(major)
        return found

    before, after = before_and_after(version, PDL)
    assert majors_with_pdl(before) == [9, 10, 11, 12, 13]
    assert majors_with_pdl(after) == [9, 10, 11, 13]


def test_only_sm12x_loses_pdl_where_the_switch_asks_the_platform(tmp_path):
    interface = releases.tree("vllm-0.36.0").text("vllm/platforms/interface.py")
    is_family = function(ast.parse(interface), "is_device_capability_family")

    def has_pdl(module, number):
        platform = SimpleNamespace(
            get_device_capability=lambda device_id: SimpleNamespace(to_int=lambda: number),
            has_device_capability=lambda least: number >= least,
            is_device_capability_family=lambda family: is_family(platform, family),
        )
        return function(module, "is_arch_support_pdl")(platform)

    before, after = before_and_after("0.36.0", PDL)
    chips = [89, 90, 103, 120, 121, 130]
    assert [chip for chip in chips if has_pdl(before, chip)] == [90, 103, 120, 121, 130]
    assert [chip for chip in chips if has_pdl(after, chip)] == [90, 103, 130]

    patched = {FILES[PDL]: plan("0.36.0", PDL).changes[FILES[PDL]].after.content}
    files = patched | {"vllm/platforms/interface.py": interface}
    assert verdicts("check", make_tree(tmp_path / "whole", files), PDL) == ["applied"]
    files = patched | {"vllm/platforms/interface.py": ""}
    assert verdicts("check", make_tree(tmp_path / "without", files), PDL) == ["conflict"]


@pytest.mark.parametrize("version", WITH_GLM)
def test_the_top_k_kernel_is_handed_no_stale_pool_id_in_prefill_or_decode(version):
    def handed(module):
        stale = SimpleNamespace(int32=torch.int32, empty=lambda shape, **kind: torch.full(shape, 77, **kind))
        tensor = torch.zeros(1)
        names = {"torch": stale, "num_rows": 2, "select_k": 3, "q_slice": tensor, "logits": tensor}
        branches = [node.body for node in ast.walk(module) if isinstance(node, ast.If)]
        allocating = [body for body in branches if ast.unparse(body[0]).startswith("pool_topk = torch.")]
        return [execute(body, **names)["topk_dst"].unique().tolist() for body in allocating]

    before, after = before_and_after(version, FILL)
    assert handed(before) == [[77], [77]]
    assert handed(after) == [[-1], [-1]]


class Pointer:
    """Triton's, on a list of numbers."""

    def __init__(self, values, offsets=0):
        self.values, self.offsets = values, torch.as_tensor(offsets)

    def __add__(self, offsets):
        return Pointer(self.values, self.offsets + offsets)

    def load(self, mask=True, other=0):
        mask = torch.as_tensor(mask)
        return torch.where(mask, self.values[self.offsets * mask], other)

    def store(self, values, mask):
        self.values[self.offsets[mask]] = values[mask].to(self.values.dtype)


TRITON = SimpleNamespace(
    constexpr=int,
    int32=torch.int32,
    program_id=lambda axis: 0,
    arange=torch.arange,
    where=torch.where,
    minimum=lambda tensor, most: tensor.clamp(max=most),
    load=Pointer.load,
    store=Pointer.store,
)


@pytest.mark.parametrize("version", WITH_GLM)
def test_a_pool_beyond_the_request_selects_no_token(version):
    def tokens(module, pool_ids):
        """Of a request of 11 tokens in pools of 2: five complete pools, and one token in the tail."""
        kernel = function(module, "_expand_pools_and_append_tail_kernel", tl=TRITON)
        sizes = {"topk": 6, "out_cols": 7, "POOL_SIZE": 2, "BLOCK_COLS": 8, "pid_s0": 3, "out_s0": 7}
        if "SEQ_OFFSET" in kernel.__annotations__:
            sizes["SEQ_OFFSET"] = 0
        out = torch.zeros(7, dtype=torch.int32)
        kernel(Pointer(torch.tensor(pool_ids)), Pointer(torch.tensor([11])), Pointer(out), **sizes)
        return out.tolist()

    before, after = before_and_after(version, BOUNDS)
    assert tokens(before, [4, 0, -1]) == tokens(after, [4, 0, -1]) == [8, 9, 0, 1, -1, -1, 10]
    assert tokens(before, [4, 5, 900]) == [8, 9, 10, 11, 1800, 1801, 10]
    assert tokens(after, [4, 5, 900]) == [8, 9, -1, -1, -1, -1, 10]
