"""Pull requests against trees that are not their repository: all of a diff takes effect, or it conflicts."""

import json
import shutil
from pathlib import Path

import pytest

from sparkfleet.packages.index import Platform, wheel
from sparkfleet.patches.kinds.catalog import load_file
from sparkfleet.patches.planning.compiled import Installation
from sparkfleet.patches.planning.planner import plan_series
from sparkfleet.patches.tree.files import Edit, File
from sparkfleet.patches.tree.views import Folder, open_tree
from sparkfleet.site.lock import read_lock
from sparkfleet.site.stack import find_stack
from tests.patches import releases
from tests.patches.repositories import files_of
from tests.patches.support import CORE, RAISE, RAISED, diff, make_tree, patches, snapshot, verdicts

CASES = Path(__file__).parents[1] / "data/diffs"
WHEEL = {"pkg-1.dist-info/RECORD": ""}
CHECKOUT = {"pyproject.toml": ""}


def edit(path):
    return diff(path, "a = 1\n", "a = 2\n")


def new(path):
    return diff(path, None, "a = 2\n")


def move(old, to):
    return f"diff --git a/{old} b/{to}\nsimilarity index 100%\nrename from {old}\nrename to {to}\n"


def apply_case(name, tmp_path):
    """Its entries, and its files before and after."""
    root = shutil.copytree(CASES / name / "root", tmp_path / "root")
    before = files_of(root)
    entries = patches("apply", root, *sorted(path for path in (CASES / name).iterdir() if path.is_file()))
    return entries, *({path: file[0] for path, file in files.items()} for files in (before, files_of(root)))


def test_an_edit_survives_a_later_rename(tmp_path):
    [entry], files, after = apply_case("edit-then-rename", tmp_path)
    files["engine/bounds.py"] = files.pop("engine/limits.py").replace(b"_5 = 5", b"_5 = 500")
    assert (entry["verdict"], after) == ("applies", files)


def test_a_new_file_may_be_renamed_by_a_later_commit(tmp_path):
    [entry], files, after = apply_case("add-then-rename", tmp_path)
    files["engine/backoff.py"] = b"".join(b"WAIT_%d = 1\n" % number for number in range(1, 10))
    assert (entry["verdict"], after) == ("applies", files)


def test_a_file_cannot_move_in_from_a_folder_that_the_tree_lacks(tmp_path):
    [entry], files, after = apply_case("moved-in", tmp_path)
    assert (entry["verdict"], after) == ("conflict", files)
    assert "tests/fakes.py is not in this tree" in entry["reason"]


def test_a_merged_change_is_applied_without_its_helper_script(tmp_path):
    [entry], files, after = apply_case("merged-with-a-script", tmp_path)
    assert (entry["verdict"], after) == ("applied", files)
    assert "left out" in entry["reason"] and "scripts/measure.sh" in entry["reason"]


def test_a_kernel_is_changed_where_the_wheel_ships_it(tmp_path):
    [entry], files, after = apply_case("kernel-in-the-wheel", tmp_path)
    for path in ("jitlib/modes.py", "jitlib/data/csrc/launch.cu"):
        files[path] = files[path].replace(b"4 = 4", b"4 = 64")
    assert (entry["verdict"], after) == ("applies", files)


def test_a_merged_series_is_applied_though_its_second_diff_hides_the_first(tmp_path):
    entries, files, after = apply_case("series-already-there", tmp_path)
    assert ([entry["verdict"] for entry in entries], after) == (["applied", "applied"], files)


def test_a_diff_that_is_listed_again_after_its_reverse_applies_again(root, save):
    series = [save("1.diff", RAISE), save("2.diff", diff("pkg/core.py", RAISED, CORE)), save("3.diff", RAISE)]
    assert verdicts("apply", root, *series) == ["applies"] * 3
    assert (root / "pkg/core.py").read_text() == RAISED


@pytest.mark.parametrize("there", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        edit("tests/kernels/moe.cu"),
        new("tests/test_[new].py"),
        edit("docs/index.md"),
        new("examples/chat.py"),
        edit(".buildkite/pipeline.yaml"),
        new("tools/report.py"),
        edit("README.md"),
        new("NOTES.md"),
        edit("requirements/test.txt"),
        edit("csrc/README.md"),
        edit("pkg/tests/test_core.py"),
    ],
    ids=lambda text: text.split("\n")[1],
)
def test_what_no_installed_package_uses_is_left_out_and_named(root, save, text, there):
    make_tree(root, WHEEL | {"pkg/core.py": RAISED if there else CORE})
    [entry] = patches("check", root, save("pr.diff", RAISE + text))
    assert (entry["verdict"], entry["files"]) == (("applied", []) if there else ("applies", ["pkg/core.py"]))
    assert entry["reason"].endswith(text.split("\n")[1].removeprefix("+++ b/"))


@pytest.mark.parametrize("half_is_there", [False, True])
@pytest.mark.parametrize(
    ("files", "text", "reason"),
    [
        (WHEEL, edit("csrc/moe.cu"), "Pin a git source"),
        (WHEEL, new("csrc/moe.cu"), "Pin a git source"),
        (WHEEL, diff("csrc/moe.cu", "a\n", None), "Pin a git source"),
        (WHEEL, edit("csrc/generate.py"), "Pin a git source"),
        (WHEEL, new("kernels/gemm.cu"), "Pin a git source"),
        (WHEEL, edit("pkg/native/ops.cpp"), "Pin a git source"),
        (WHEEL, edit("CMakeLists.txt"), "Pin a git source"),
        (WHEEL, edit("setup.py"), "Pin a git source"),
        (WHEEL, edit("requirements/common.txt"), "the stack's `requires`"),
        (WHEEL, edit("kernels/gemm.py"), "kernels/gemm.py is not in this tree"),
        (WHEEL | {"docker/__init__.py": ""}, edit("docker/api.py"), "docker/api.py is not in this tree"),
        (WHEEL, edit("shim.py"), "shim.py is not in this tree"),
        (
            WHEEL | {"other/__init__.py": "", "other/data/csrc/x.cu": ""},
            new("csrc/moe.cu"),
            "Pin a git source",
        ),
        (
            WHEEL | {"pkg/data/csrc/moved/moe.cu": "a = 1\n"},
            edit("csrc/moe.cu"),
            "moe.cu is not in this tree",
        ),
        (WHEEL | {"pkg/csrc/a.cu": "a = 1\n", "pkg/_C.abi3.so": ""}, edit("pkg/csrc/a.cu"), None),
        (
            WHEEL | {"pkg/pkg_ext/a.cu": "a = 1\n", "pkg_ext.cpython-312.so": ""},
            edit("pkg/pkg_ext/a.cu"),
            None,
        ),
        (CHECKOUT | {"csrc/moved/moe.cu": "a = 1\n"}, edit("csrc/moe.cu"), "csrc/moe.cu is not in this tree"),
        (CHECKOUT, edit("csrc/moe.cu"), "csrc/moe.cu is not in this tree"),
        (CHECKOUT | {"tools/other.py": ""}, edit("tools/generate.py"), "generate.py is not in this tree"),
        (CHECKOUT, edit("cmake/cutlass.cmake"), "cutlass.cmake is not in this tree"),
    ],
)
def test_nothing_else_is_left_out(root, save, files, text, reason, half_is_there):
    before = snapshot(make_tree(root, files | {"pkg/core.py": RAISED if half_is_there else CORE}))
    [entry] = patches("apply", root, save("pr.diff", RAISE + text))
    assert (entry["verdict"], snapshot(root)) == ("conflict", before)
    prebuilt = "only a part of it is there" if half_is_there else ".so has it already compiled. Pin a git"
    assert (reason or prebuilt) in entry["reason"]


@pytest.mark.parametrize(
    ("files", "text", "changed"),
    [
        (WHEEL, new("kernels/gemm.py"), ["kernels/gemm.py"]),
        (WHEEL, new("eval/__init__.py"), ["eval/__init__.py"]),
        (WHEEL, new("jit/ops.py") + new("jit/ops.cu"), ["jit/ops.cu", "jit/ops.py"]),
        (WHEEL, new("tools/t.py") + diff("pkg/a.py", None, "import tools.t\n"), ["pkg/a.py", "tools/t.py"]),
        (
            WHEEL,
            new("docs/t.txt") + diff("pkg/a.py", None, "open('docs/t.txt')\n"),
            ["docs/t.txt", "pkg/a.py"],
        ),
        (WHEEL | {"pkg/data/csrc/a.cu": ""}, new("csrc/moe/b.cu"), ["pkg/data/csrc/moe/b.cu"]),
        (WHEEL | {"pkg/data/include/a.h": "a = 1\n"}, edit("include/a.h"), ["pkg/data/include/a.h"]),
        (WHEEL | {"pkg/data/cub/a.h": "a = 1\n"}, edit("3rdparty/cub/a.h"), ["pkg/data/cub/a.h"]),
        (
            WHEEL | {"pkg/jit/csrc/a.cu": "a = 1\n", "pkg/_C.so": ""},
            edit("pkg/jit/csrc/a.cu"),
            ["pkg/jit/csrc/a.cu"],
        ),
        (WHEEL | {"pkg/fakes.py": ""}, move("pkg/fakes.py", "tests/fakes.py"), ["pkg/fakes.py"]),
        (WHEEL, new("tests/fakes.py") + move("tests/fakes.py", "pkg/fakes.py"), ["pkg/fakes.py"]),
        (
            CHECKOUT,
            new("csrc/a.cu") + new("docs/a.md") + new("tools/a.py"),
            ["csrc/a.cu", "docs/a.md", "tools/a.py"],
        ),
    ],
)
def test_the_rest_of_a_diff_takes_effect(root, save, tmp_path, files, text, changed):
    patch = save("pr.diff", RAISE + text)
    [entry] = patches("apply", make_tree(root, files), patch)
    assert (entry["verdict"], entry["files"]) == ("applies", sorted([*changed, "pkg/core.py"]))
    shutil.rmtree(root / ".sparkfleet-patches")
    assert verdicts("check", root, patch) == ["applied"]


def test_a_package_under_src_is_found_at_the_wheels_top(root, save):
    patch = save(
        "pr.diff", diff("src/pkg/core.py", CORE, RAISED) + new("src/pkg/new.py") + edit("tests/a.py")
    )
    assert patches("check", root, patch)[0]["files"] == ["pkg/core.py", "pkg/new.py"]


def test_inside_a_package_a_folder_called_tools_is_code(root, save):
    patch = save("pr.diff", diff("core.py", CORE, RAISED) + new("tools/a.py"))
    assert patches("check", root, patch, "--subdir", "pkg")[0]["files"] == ["pkg/core.py", "pkg/tools/a.py"]


def test_a_test_is_not_taken_for_the_module_of_the_same_name(root, save):
    patch = save("fix.diff", diff("tests/pkg/core.py", CORE, RAISED, ("", "")))
    assert verdicts("check", root, patch) == ["not-applicable"]


@pytest.mark.parametrize(
    ("path", "installation", "reason"),
    [
        ("csrc/a.cu", Installation(), "all hunks fit"),
        ("csrc/a.cu", Installation(built=False), "`build = false`"),
        ("flashinfer/data/a.cu", Installation(built=False), "all hunks fit"),
        ("flashinfer/data/a.cu", Installation(packages=("flashinfer-jit-cache",)), "already compiled"),
    ],
)
def test_a_stack_may_leave_sources_uncompiled(root, save, path, installation, reason):
    tree = Folder(make_tree(root, CHECKOUT | {path: "a = 1\n", "flashinfer/__init__.py": ""}))
    patch = load_file(save("pr.diff", edit(path)), "pr.diff")
    [outcome] = plan_series(tree, [patch], "aarch64", installation=installation).outcomes
    assert reason in outcome.reason


def test_half_a_diff_on_an_earlier_versions_record_is_not_applied(root, save):
    patch = save("pr.diff", RAISE + new("kernels/gemm.py"))
    half = Edit(File(CORE.encode()), File(RAISED.encode()))
    states = [{"sha256": file.sha256, "mode": "644"} for file in (half.before, half.after)]
    record = {"name": "pr.diff", "origin": str(patch), "digest": load_file(patch, "pr.diff").digest}
    record |= {"files": {"pkg/core.py": states}, "folders": []}
    index = json.dumps({"format": 1, "applied": [record], "unfinished": None})
    make_tree(root, {"pkg/core.py": RAISED})
    make_tree(
        root / ".sparkfleet-patches",
        {"state.json": index, half.before.sha256: CORE, half.after.sha256: RAISED},
    )

    assert verdicts("check", root, patch) == ["conflict"]
    assert verdicts("revert", root, patch) == ["applied"]
    assert patches("apply", root, patch)[0]["files"] == ["kernels/gemm.py", "pkg/core.py"]


def comment_added(tree, shipped, path, mark):
    text = tree.text(shipped)
    return diff(path, text, f"{mark} Changed.\n{text}")


@pytest.mark.slow
def test_flashinfers_kernels_change_in_its_real_wheel(save):
    stack = find_stack("gb10")
    archive = wheel(read_lock(stack)["flashinfer-python"], Platform.of(stack))
    tree = open_tree(archive)
    text = comment_added(tree, "flashinfer/utils.py", "flashinfer/utils.py", "#") + new("tests/test_norm.py")
    for path in ("csrc/norm.cu", "include/flashinfer/utils.cuh"):
        text += comment_added(tree, f"flashinfer/data/{path}", path, "//")
    [entry] = patches("check", archive, save("pr.diff", text + new("csrc/sm121/new.cu")))
    assert entry["files"] == [
        "flashinfer/data/csrc/norm.cu",
        "flashinfer/data/csrc/sm121/new.cu",
        "flashinfer/data/include/flashinfer/utils.cuh",
        "flashinfer/utils.py",
    ]


@pytest.mark.slow
def test_vllms_kernels_change_in_its_sources_and_not_in_its_wheel(save):
    patch = save("pr.diff", comment_added(releases.tree("vllm-0.25.1"), "csrc/ops.h", "csrc/ops.h", "//"))
    assert verdicts("check", releases.archive("vllm-0.25.1"), patch) == ["applies"]
    [entry] = patches("check", releases.archive("vllm-0.35.0"), patch)
    assert entry["verdict"] == "conflict" and "Pin a git source" in entry["reason"]
