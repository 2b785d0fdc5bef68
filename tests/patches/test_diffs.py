"""Operators' unified diffs, as they really save them."""

import codecs
import os
import subprocess

import pytest

from tests.patches.support import CORE, RAISE, RAISED, diff, make_tree, patches, refused, snapshot, verdicts

GIT_HEADER = "diff --git a/pkg/core.py b/pkg/core.py\nindex 1111111..2222222 100644\n"


def mail(body):
    return (
        f"From {'a' * 40} Mon Sep 17 00:00:00 2001\nFrom: Operator <operator@example.org>\n"
        "Subject: [PATCH] Raise the limit\n\n- a list\n+ in the message\n---\n pkg/core.py | 2 +-\n\n"
        f"{GIT_HEADER}{body}-- \n2.43.0\n\n"
    )


SAVED = {
    "plain": RAISE,
    "git": GIT_HEADER + RAISE,
    "git-no-prefix": "diff --git pkg/core.py pkg/core.py\n" + diff("pkg/core.py", CORE, RAISED, ("", "")),
    "mail": mail(RAISE),
    "bom-crlf": codecs.BOM_UTF8 + mail(RAISE).replace("\n", "\r\n").encode(),
    "trimmed": RAISE.replace("\n \n", "\n\n").rstrip(),
    "orig": diff("pkg/core.py", CORE, RAISED, ("", "")).replace("core.py", "core.py.orig\t2026-01-01", 1),
    "dot": diff("pkg/core.py", CORE, RAISED, ("./", "./")),
    "two-folders": diff("pkg/core.py", CORE, RAISED, ("old/", "new/")),
    "absolute": diff("pkg/core.py", CORE, RAISED, ["/usr/lib/python3/dist-packages/"] * 2),
    "two-commits": mail(diff("pkg/core.py", CORE, CORE.replace("1", "5")))
    + mail(diff("pkg/core.py", CORE.replace("1", "5"), RAISED)),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_saved_form_applies_and_is_then_recognised(root, save, tmp_path, form):
    patch = save("fix.patch", SAVED[form])
    assert verdicts("apply", root, patch) == ["applies"]
    assert (root / "pkg/core.py").read_text() == RAISED
    assert verdicts("check", make_tree(tmp_path / "by hand", {"pkg/core.py": RAISED}), patch) == ["applied"]


@pytest.mark.parametrize("patch_ending", ["\n", "\r\n"])
@pytest.mark.parametrize("crlf_lines", [99, 3])
def test_a_target_keeps_its_line_endings(root, save, patch_ending, crlf_lines):
    make_tree(root, {"pkg/core.py": CORE.replace("\n", "\r\n", crlf_lines)})
    assert verdicts("apply", root, save("fix.diff", RAISE.replace("\n", patch_ending))) == ["applies"]
    lines = RAISED.replace("\n", "\r\n", 99 if crlf_lines == 99 else 2)
    assert (root / "pkg/core.py").read_bytes() == lines.encode()


def test_paths_that_a_wheel_lacks_are_left_out_and_named(root, save):
    text = RAISE + diff("tests/test_old.py", "a\n", "b\n") + diff("tests/test_[new].py", None, "x = 1\n")
    [entry] = patches("apply", root, save("pr.diff", text + diff("csrc/moe.cu", "a\n", "b\n")))
    assert (entry["verdict"], entry["files"]) == ("applies", ["pkg/core.py"])
    assert "tests/test_old.py, tests/test_[new].py, csrc/moe.cu" in entry["reason"]
    assert "compiled code stays" in entry["reason"]
    assert not (root / "tests").exists()


def test_a_file_that_diff_only_names_is_pointed_out(root, save):
    [entry] = patches("check", root, save("fix.diff", "Only in b/pkg: new.py\n" + RAISE))
    assert "lacks the content of b/pkg/new.py" in entry["reason"]


def test_new_files_may_lie_outside_the_package(root, save):
    before = snapshot(root)
    patch = save(
        "add.diff",
        diff("pkg-1+cpu.dist-info/METADATA", None, "Name: pkg\n") + diff("shim.py", None, "x = 1\n"),
    )
    assert patches("apply", root, patch)[0]["files"] == ["pkg-1+cpu.dist-info/METADATA", "shim.py"]
    assert verdicts("revert", root, patch) == ["applied"]
    assert snapshot(root) == before


@pytest.mark.parametrize(
    ("text", "verdict", "reason"),
    [
        (diff("pkg/core.py", CORE.replace("os", "sys"), RAISED), "conflict", "hunk at line 1 does not fit"),
        (diff("pkg/moved.py", "a\n", "b\n"), "not-applicable", "no pkg/moved.py"),
        (RAISE + diff("pkg/moved.py", "a\n", "b\n"), "conflict", "pkg/moved.py"),
        (RAISE + diff("pkg/done.py", "x = 1\n", "x = 2\n"), "conflict", "pkg/done.py"),
        (diff("pkg/done.py", None, "x = 3\n"), "conflict", "already exists"),
        (diff("tests/test_old.py", "a\n", "b\n"), "not-applicable", "tests/test_old.py"),
        (diff("pkg/core.py", CORE, CORE + "def (\n"), "conflict", "would not compile (line 8"),
        (diff("pkg/core.py", CORE, CORE + "return\n"), "conflict", "'return' outside function"),
        (diff("pkg/core.py", CORE, CORE.replace("import os\n", "")), "conflict", "undefined name os"),
        (diff("../outside.py", None, "x = 1\n"), "conflict", "not a path inside"),
        (diff("pkg/core.py/x.py", None, "x = 1\n"), "conflict", "is a file"),
    ],
)
def test_what_does_not_fit_writes_nothing(root, save, tmp_path, text, verdict, reason):
    make_tree(root, {"pkg/done.py": "x = 2\n"})
    patch, before = save("fix.diff", text), snapshot(tmp_path)
    [entry] = patches("apply", root, patch)
    assert entry["verdict"] == verdict and reason in entry["reason"]
    assert snapshot(tmp_path) == before


def test_a_link_out_of_the_tree_is_not_followed(root, save, tmp_path):
    outside = make_tree(tmp_path / "outside", {"core.py": CORE})
    (root / "pkg/linked").symlink_to(outside)
    [entry] = patches("apply", root, save("fix.diff", diff("pkg/linked/core.py", CORE, RAISED)))
    assert entry["verdict"] == "conflict" and "symbolic link" in entry["reason"]
    assert (outside / "core.py").read_text() == CORE


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a whole unified diff"),
        ("<html>Sign in</html>\n", "not a whole unified diff"),
        (RAISE[:-20], "not a whole unified diff"),
        (RAISE.encode("utf-16"), "UTF-16"),
        (RAISE + "+forgotten = 1\n", "longer than its @@ line"),
        ("--- a/pkg/core.py\n+++ b/pkg/core.py\n@@ -2,0 +3 @@\n+x = 1\n", "no context"),
        (diff("other/core.py", CORE, RAISED), "does not hold other"),
        (diff("other/new.py", None, CORE), "does not hold other"),
    ],
)
def test_a_broken_diff_or_a_wrong_root_is_an_error(root, save, content, message):
    assert message in refused("patch", "check", root, save("fix.diff", content))


def test_repeated_code_is_not_patched_a_second_time_further_down(root, save):
    block = "a = 1\nb = 2\nc = 3\nd = 4\ne = 5\nf = 6\n"
    old = "first = 0\n" + block + "second = 0\n" + block + "last = 0\n"
    new = old.replace("d = 4\n", "extra = 1\nd = 4\n", 1)
    patch = save("fix.diff", diff("pkg/core.py", old, new))
    assert verdicts("check", make_tree(root, {"pkg/core.py": old}), patch) == ["applies"]
    assert verdicts("check", make_tree(root, {"pkg/core.py": new}), patch) == ["applied"]


def test_paths_may_start_in_a_subfolder(root, save):
    patch = save("fix.diff", diff("core.py", CORE, RAISED))
    assert patches("check", root, patch, "--subdir", "pkg/")[0]["files"] == ["pkg/core.py"]


def test_a_real_commit_with_a_rename_a_mode_and_a_binary_file(root, save, tmp_path):
    work = make_tree(tmp_path / "work", {"pkg/__init__.py": "", "pkg/core.py": CORE})

    def git(*args):
        env = {"PATH": os.environ["PATH"]}
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *identity, *args], cwd=work, env=env)

    git("init", "-q"), git("add", "."), git("commit", "-qm", "one")
    (work / "pkg/core.py").rename(work / "pkg/cœur tôt.py")
    (work / "pkg/__init__.py").chmod(0o755)
    make_tree(work, {"pkg/table.bin": b"\0\r\n\xff"})
    git("add", "."), git("commit", "-qm", "two")
    patch = save("0001-two.patch", git("format-patch", "-1", "--stdout"))

    assert verdicts("apply", root, patch) == ["applies"]
    assert snapshot(root / "pkg") == snapshot(work / "pkg")
    assert verdicts("check", work, patch) == ["applied"]
