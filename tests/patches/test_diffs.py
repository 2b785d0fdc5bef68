"""Operators' unified diffs, as they really save them."""

import codecs
import os
import quopri
import shutil
import tempfile

import pytest

from tests.patches.repositories import Repository, files_of
from tests.patches.support import (
    CORE,
    RAISE,
    RAISED,
    diff,
    make_tree,
    make_wheel,
    patches,
    refused,
    snapshot,
    sparkfleet,
    verdicts,
)

GIT_HEADER = "diff --git a/pkg/core.py b/pkg/core.py\nindex 1111111..2222222 100644\n"
RECURSIVE = "diff -ru a/pkg/core.py b/pkg/core.py\n" + RAISE
LINK = "diff --git a/pkg/link b/pkg/link\nnew file mode 120000\n" + diff("pkg/link", None, "core.py\n")
SUBMODULE = "diff --git a/pkg/cub b/pkg/cub\nindex 1111111..2222222 160000\n" + diff("pkg/cub", "1\n", "2\n")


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
    "quoted-printable": mail(quopri.encodestring(RAISE.encode()).decode()).replace(
        "Subject:", "Content-Transfer-Encoding: quoted-printable\nSubject:"
    ),
    "date-after-spaces": RAISE.replace("core.py\n", "core.py    2026-01-01 10:00:00.000000000 +0100\n"),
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


def test_a_diff_that_converts_line_endings_does_so(root, save):
    make_tree(root, {"pkg/core.py": CORE.replace("\n", "\r\n")})
    patch = save("fix.diff", diff("pkg/core.py", CORE.replace("\n", "\r\n"), RAISED))
    assert verdicts("apply", root, patch) == ["applies"]
    assert (root / "pkg/core.py").read_bytes() == RAISED.encode()


def test_a_renamed_file_keeps_its_line_endings_and_its_mode(root, save):
    make_tree(root, {"pkg/core.py": CORE.replace("\n", "\r\n")}).joinpath("pkg/core.py").chmod(0o640)
    header = "diff --git a/pkg/core.py b/pkg/new.py\nrename from pkg/core.py\nrename to pkg/new.py\n"
    assert verdicts("apply", root, save("fix.diff", header + RAISE.replace("b/pkg/core", "b/pkg/new"))) == [
        "applies"
    ]
    assert snapshot(root)["pkg/new.py"] == (RAISED.replace("\n", "\r\n").encode(), 0o640)


@pytest.mark.parametrize(
    "remark",
    [
        "Only in b/pkg: new.py",
        "Nur in b/pkg: new.py",
        "Binary files a/pkg/new.py and b/pkg/new.py differ",
        "Binärdateien a/pkg/new.py und b/pkg/new.py sind verschieden.",
        "diff --git a/pkg/new.py b/pkg/new.py\nnew file mode 100644\n"
        "Binary files /dev/null and b/pkg/new.py differ",
    ],
)
def test_a_file_that_the_diff_only_names_is_a_conflict(root, save, remark):
    [entry] = patches("check", root, save("fix.diff", f"{remark}\n{RECURSIVE}"))
    assert entry["verdict"] == "conflict" and "pkg/new.py: the diff only names it" in entry["reason"]


def test_it_may_only_name_litter_and_what_is_left_out(root, save):
    remarks = "Only in b/pkg: __pycache__\nOnly in b/pkg: core.py.orig\nOnly in b/docs: plot.png\n"
    [entry] = patches("check", root, save("fix.diff", remarks + RECURSIVE))
    assert entry["verdict"] == "applies" and entry["reason"].endswith(": docs/plot.png")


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
        (diff("pkg/" + "x" * 300, None, "x = 1\n"), "conflict", "not a path inside"),
        (RAISE + LINK, "conflict", "pkg/link: it is a symbolic link"),
        (RAISE + SUBMODULE, "conflict", "pkg/cub: it is a submodule"),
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
        (RAISE + "\n+forgotten = 1\n", "longer than its @@ line"),
        pytest.param(RAISE * 5001, "more than 5,000 changes", id="too-many"),
        (RAISE + "diff --git a/pkg/a b/pkg/a\nold mode 100644\n", "is not whole"),
        (GIT_HEADER + diff("pkg/other.py", None, CORE), "names two files"),
        (diff("pkg/é.py", None, CORE).encode("latin-1"), "is not UTF-8"),
        (RAISE + GIT_HEADER, "no hunk follows"),
        (RAISE + "diff --cc pkg/merged.py\n@@@ -1,1 -1,1 +1,1 @@@\n++x = 1\n", "shows a merge"),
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
    repository = Repository(work := tmp_path / "work")
    repository.commit({"pkg/__init__.py": "", "pkg/core.py": CORE})
    (work / "pkg/core.py").rename(work / "pkg/cœur tôt.py")
    (work / "pkg/__init__.py").chmod(0o755)
    repository.commit({"pkg/table.bin": b"\0\r\n\xff"})
    patch = save("0001-two.patch", repository.git("format-patch", "-1", "--stdout"))

    assert verdicts("apply", root, patch) == ["applies"]
    assert snapshot(root / "pkg") == snapshot(work / "pkg")
    assert verdicts("check", work, patch) == ["applied"]


def test_the_users_git_and_locale_change_no_result(root, save, tmp_path, monkeypatch):
    work = Repository(tmp_path / "work")
    work.commit({"pkg/__init__.py": "", "pkg/core.py": CORE})
    work.commit({"pkg/core.py": RAISED + "x = 1 \n", "pkg/table.bin": b"\0\r\n\xff", "pkg/é.txt": "a\r\n"})
    patch = save("fix.patch", work.git("format-patch", "-1", "--stdout"))
    expected = sparkfleet("patch", "diff", root, patch).stdout_bytes

    # As a git that was built with SHA-256 for its default.
    program = f'#!/bin/sh\nGIT_DEFAULT_HASH=sha256 exec {shutil.which("git")} "$@"\n'
    settings = "[core]\nautocrlf = true\n[apply]\nwhitespace = fix\n[diff]\nnoprefix = true\n"
    home = make_tree(tmp_path / "home", {"git": program, ".gitconfig": settings})
    (home / "git").chmod(0o755)
    monkeypatch.setenv("PATH", str(home), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("GIT_DIR", str(work.folder / ".git"))
    monkeypatch.setenv("LANGUAGE", "de")
    monkeypatch.setattr(tempfile, "tempdir", str(work.folder))

    assert sparkfleet("patch", "diff", root, patch).stdout_bytes == expected
    assert verdicts("apply", root, patch) == ["applies"]
    assert files_of(root) == work.files()


def test_a_damaged_member_of_a_wheel_is_an_error(save, tmp_path):
    wheel = make_wheel(tmp_path / "pkg.whl", {"pkg/core.py": CORE, "pkg-1.dist-info/RECORD": ""})
    wheel.write_bytes(wheel.read_bytes().replace(b"LIMIT", b"TIMID"))
    assert "Download it again" in refused("patch", "check", wheel, save("fix.diff", RAISE))
