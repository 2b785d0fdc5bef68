"""Diffs in the forms that recipes for containers have: other prefixes, a short last hunk, or reversed."""

import hashlib
import shutil
import subprocess

import pytest

from sparkfleet.patches.kinds.catalog import load_file
from sparkfleet.patches.kinds.options import Options
from tests.patches import releases
from tests.patches.repositories import Repository, files_of
from tests.patches.support import (
    CORE,
    RAISE,
    RAISED,
    diff,
    make_tree,
    patches,
    refused,
    snapshot,
    sparkfleet,
    verdicts,
)

WAIT = "pkg/engine/wait.py"
INSTALLED = "usr/local/lib/python3.12/dist-packages"
LONG = "".join(f"v{number} = {number}\n" for number in range(30))
LONG_CHANGED = LONG.replace("v9 = 9", "v9 = 90")


def headed(old, new, text=RAISE):
    return f"--- {old}\n+++ {new}\n" + text[text.index("@@") :]


def gits(path, text=RAISE):
    return f"diff --git a/{path} b/{path}\n" + headed(f"a/{path}", f"b/{path}", text)


def forms(path, text=RAISE):
    package, inner = path.split("/", 1)
    name = path.rpartition("/")[2]
    names = {
        "container": (f"a/{INSTALLED}/{path}", f"b/{INSTALLED}/{path}"),
        "absolute": (f"/{INSTALLED}/{path}.orig", f"/{INSTALLED}/{path}"),
        "venv": [f"/opt/venv/lib/python3.12/site-packages/{path}"] * 2,
        "checkout": [f"/workspace/{package}/{path}"] * 2,
        "overlay": (f"a/overlay/{path}", f"b/overlay/{path}"),
        "orig-folder": (f"{package}.orig/{inner}", path),
        "new-folder": (path, f"{package}.new/{inner}"),
        "copy-before": (f"/tmp/{name}.orig", f"/{INSTALLED}/{path}"),
        "copy-after": (f"/{INSTALLED}/{path}", "/tmp/fixed.py"),
        "inside": (f"a/{inner}", f"b/{inner}"),
        "inside-plain": (inner, inner),
        "bare": (f"{name}.orig", name),
    }
    texts = {form: headed(*pair, text) for form, pair in names.items()}
    for form, prefixed in (
        ("container", f"{INSTALLED}/{path}"),
        ("overlay", f"mods/x/{path}"),
        ("inside", inner),
    ):
        texts[f"git-{form}"] = gits(prefixed, text)
    return texts


@pytest.fixture
def site(root):
    return make_tree(root, {"pkg/engine/__init__.py": "", WAIT: CORE, "other/__init__.py": ""})


@pytest.mark.parametrize("form", forms(WAIT))
def test_a_prefix_is_found_whether_the_diff_applies_is_there_or_conflicts(site, save, form):
    patch = save("fix.patch", forms(WAIT)[form])
    assert patches("check", site, patch)[0]["files"] == [WAIT]
    assert verdicts("check", make_tree(site, {WAIT: RAISED}), patch) == ["applied"]
    [entry] = patches("check", make_tree(site, {WAIT: CORE.replace("1", "7")}), patch)
    assert entry["reason"].startswith(f"{WAIT}: the hunk at line 1 does not fit")


@pytest.mark.parametrize("form", ["container", "git-container", "overlay", "checkout", "orig-folder"])
@pytest.mark.parametrize("path", [WAIT, "pkg/core.py"])
def test_a_prefix_is_found_from_inside_the_package(site, save, form, path):
    patch = save("fix.patch", forms(path)[form])
    assert patches("check", site, patch, "--subdir", "pkg")[0]["files"] == [path]


@pytest.mark.parametrize("prefix", [f"{INSTALLED}/pkg/", "overlay/pkg/", ""])
def test_a_new_file_alone_finds_its_folder(root, save, prefix):
    make_tree(root, {WAIT: CORE})
    patch = save("add.patch", diff(f"{prefix}engine/new.py", None, CORE))
    assert patches("check", root, patch)[0]["files"] == ["pkg/engine/new.py"]


@pytest.mark.parametrize("copy", ["pkg.orig", "pkg-before"])
def test_two_folders_side_by_side_may_add_and_delete_files(site, save, tmp_path, copy):
    work = shutil.copytree(site, tmp_path / "work")
    shutil.copytree(work / "pkg", work / copy)
    (make_tree(work, {WAIT: RAISED, "pkg/new.py": "x = 1\n"}) / "pkg/core.py").unlink()
    text = subprocess.run(["diff", "-ruN", copy, "pkg"], cwd=work, capture_output=True).stdout
    assert verdicts("apply", site, save("fix.patch", text)) == ["applies"]
    assert files_of(site / "pkg") == files_of(work / "pkg")


@pytest.mark.parametrize(
    ("twin", "text"),
    [
        ("other/engine/wait.py", forms(WAIT)["inside"]),
        ("pkg/wait.py", forms(WAIT)["bare"]),
        ("pkg/twin.py", headed("a/pkg/twin.py", f"b/{WAIT}")),
    ],
)
def test_of_two_files_only_one_may_fit(site, save, twin, text):
    patch = save("fix.patch", text)
    [entry] = patches("check", make_tree(site, {twin: CORE}), patch)
    assert entry["verdict"] == "conflict" and twin in entry["reason"] and WAIT in entry["reason"]
    assert patches("check", make_tree(site, {twin: LONG}), patch)[0]["files"] == [WAIT]


@pytest.mark.parametrize(
    "path",
    ["pkg/gone/other/core.py", f"tests/{INSTALLED}/pkg/core.py", "benchmarks/core.py", "docs/pkg/core.py"],
)
def test_a_real_folder_is_no_prefix(site, save, path):
    make_tree(site, {"other/core.py": CORE, "pkg/benchmarks/core.py": CORE})
    assert verdicts("check", site, save("fix.patch", gits(path))) == ["not-applicable"]


def test_a_containers_path_to_another_package_is_a_wrong_root(site, save):
    patch = save("fix.patch", gits(f"{INSTALLED}/absent/pkg/core.py"))
    assert "does not hold absent" in refused("patch", "check", site, patch)


def cut(text, count):
    return "".join(text.splitlines(True)[:-count])


@pytest.mark.parametrize("lost", [1, 2, 3])
@pytest.mark.parametrize(
    ("old", "new"),
    [(LONG, LONG_CHANGED), (CORE, RAISED), (LONG, LONG.replace("v9 = 9\n", "v9 = 9\nadded = 1\n"))],
    ids=["code", "blank", "insertion"],
)
def test_the_last_hunk_may_lack_context(root, save, old, new, lost):
    patch = save("fix.patch", cut(diff("pkg/core.py", old, new), lost))
    assert verdicts("apply", make_tree(root, {"pkg/core.py": old}), patch) == ["applies"]
    assert (root / "pkg/core.py").read_text() == new
    shutil.rmtree(root / ".sparkfleet-patches")
    assert verdicts("check", root, patch) == ["applied"]


def test_a_download_that_broke_off_never_gives_a_part_of_a_hunk(root, save):
    new = LONG.replace("v24 = 24", "v24 = 0").replace("v27 = 27", "v27 = 0").replace("v29 = 29", "v29 = 1234")
    text = diff("pkg/core.py", LONG, new)
    make_tree(root, {"pkg/core.py": LONG})
    for length in range(text.index("@@"), len(text.rstrip()) - len("v29 = 1234")):
        result = sparkfleet("patch", "check", root, save("fix.patch", text[:length]))
        assert "not a whole unified diff" in result.stderr or "may have lost a change" in result.stdout
        assert result.exit_code


def test_a_short_diff_must_give_the_file_that_it_names(root, save, tmp_path):
    work = Repository(tmp_path / "work")
    work.commit({"pkg/core.py": LONG})
    work.commit({"pkg/core.py": LONG_CHANGED.replace("v25 = 25", "v25 = 0")})
    text = work.git("diff", "HEAD~").decode()
    patch = save("fix.patch", text[: text.index(" v12 = 12")])
    [entry] = patches("check", make_tree(root, {"pkg/core.py": LONG}), patch)
    assert entry["verdict"] == "conflict" and "may have lost a change" in entry["reason"]


def test_a_hunk_at_the_first_line_may_move_down(root, save):
    text = diff("pkg/core.py", LONG, LONG.replace("v3 = 3", "v3 = 0"))
    make_tree(root, {"pkg/core.py": f"# A licence.\n{LONG}"})
    assert verdicts("apply", root, save("fix.patch", text)) == ["applies"]
    assert (root / "pkg/core.py").read_text() == "# A licence.\n" + LONG.replace("v3 = 3", "v3 = 0")


def test_a_removal_without_context_is_not_taken_for_made(root, save):
    patch = save("fix.patch", headed("a/pkg/core.py", "b/pkg/core.py", "@@ -3 +2,0 @@\n-LIMIT = 1\n"))
    [entry] = patches("check", root, patch)
    assert entry["verdict"] == "conflict" and "it has no context" in entry["reason"]


def test_a_reversed_series_takes_its_commits_back(save, tmp_path):
    work = Repository(tmp_path / "work")
    first = work.commit({"pkg/core.py": CORE, "pkg/gone.py": "x = 1", "pkg/table.bin": b"\0one"})
    before = work.files()
    (work.folder / "pkg/gone.py").unlink()
    work.commit({"pkg/core.py": RAISED.rstrip(), "pkg/table.bin": b"\0two", "pkg/new.py": LONG})
    (work.folder / "pkg/core.py").rename(work.folder / "pkg/moved.py").chmod(0o755)
    work.commit()
    after = snapshot(work.folder / "pkg")
    patch = save("undo.patch", work.git("format-patch", "--stdout", first))

    assert verdicts("check", work.folder, patch) == ["applied"]
    assert verdicts("apply", work.folder, patch, "-R") == ["applies"]
    assert work.files() == before
    assert verdicts("apply", work.folder, patch, "-R") == ["applied"]
    assert verdicts("revert", work.folder, patch, "-R") == ["applied"]
    assert snapshot(work.folder / "pkg") == after


def test_options_enter_the_digest_and_a_plain_diff_keeps_its_own(save):
    patch = save("fix.patch", RAISE)
    options = [Options(), Options(reverse=True), Options(accept=("0" * 12,)), Options(accept=("1" * 12,))]
    digests = [load_file(patch, "fix.patch", each).digest for each in options]
    assert len(set(digests)) == len(options)
    assert digests[0] == hashlib.sha256(b"\0" + RAISE.encode()).hexdigest()


@pytest.mark.slow
def test_every_form_finds_its_file_in_vllms_real_wheel(save):
    path = "vllm/v1/worker/gpu_worker.py"
    old = releases.tree("vllm-0.35.0").text(path)
    text = cut(diff(path, old, old.replace("\nclass Worker(", "\n# Changed.\nclass Worker(")), 1)
    for form, saved in forms(path, text).items():
        [entry] = patches("check", releases.archive("vllm-0.35.0"), save(f"{form}.patch", saved))
        assert entry["files"] == [path], entry
