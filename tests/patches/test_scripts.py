"""Operators' scripts, with the habits that they really have."""

from pathlib import Path

import pytest

from sparkfleet.patches.kinds.catalog import load_file
from sparkfleet.patches.kinds.options import Options
from sparkfleet.patches.planning.planner import plan_series
from sparkfleet.patches.tree.views import Folder
from tests.patches.support import CORE, RAISE, RAISED, make_tree, patches, refused, snapshot, verdicts

HEAD = "import os, platform, subprocess, sys\nfrom pathlib import Path\n"
HEAD += "core = Path(sys.argv[1], 'pkg/core.py')\n"
EDIT = "core.write_text(core.read_text().replace('LIMIT = 1', 'LIMIT = 2'))\n"
APPEND = HEAD + "core.write_text(core.read_text() + 'EXTRA = 1\\n')\n"


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("assert 'LIMIT = 1' in core.read_text()\n" + EDIT, []),
        ("core = Path('pkg/core.py')\n" + EDIT, []),
        ("core = Path(sys.argv[1], 'core.py')\n" + EDIT, ["--subdir", "pkg"]),
        ("import pkg\ncore = Path(pkg.__file__).with_name('core.py')\n" + EDIT, []),
        ("assert platform.machine() == 'aarch64'\n" + EDIT, ["--machine", "ARM64"]),
    ],
    ids=["crashes-on-a-second-run", "cwd", "subfolder", "imports-the-package", "machine"],
)
def test_a_script_gains_a_change_set_and_idempotence(root, save, body, options):
    script, before = save("fix.py", HEAD + body), snapshot(root)
    assert patches("apply", root, script, *options)[0]["files"] == ["pkg/core.py"]
    assert verdicts("apply", root, script, *options) == ["applied"]
    assert (root / "pkg/core.py").read_text() == RAISED
    assert verdicts("revert", root, script, *options) == ["applied"]
    assert snapshot(root) == before


def test_a_skipping_script_is_not_applied_until_its_switch_is_set(root, save, monkeypatch):
    script = save("fix.py", HEAD + "if not os.getenv('FIX'):\n    print('skipping'); sys.exit()\n" + EDIT)
    [entry] = patches("apply", root, script)
    assert (entry["verdict"], entry["reason"]) == ("not-applicable", "the script changed nothing: skipping")
    monkeypatch.setenv("FIX", "1")
    assert verdicts("apply", root, script) == ["applies"]


def test_one_that_stops_half_way_changes_nothing_and_later_ones_do_not_see_it(root, save):
    broken = save("broken.py", HEAD + EDIT + "raise RuntimeError('anchor not found')\n")
    before = snapshot(root)
    first, second = patches("apply", root, broken, save("fix.py", HEAD + EDIT))
    assert first["reason"] == "the script exited with 1: RuntimeError: anchor not found"
    assert (first["verdict"], second["verdict"]) == ("conflict", "applies")
    assert snapshot(root) == before


def test_scripts_and_diffs_see_each_other_in_one_copy(root, save, monkeypatch):
    copies, export = [], Folder.export
    monkeypatch.setattr(Folder, "export", lambda *args: copies.append(export(*args)))
    raised = save("raise.diff", RAISE)
    assert verdicts("check", root, raised) == ["applies"] and not copies
    last = save("last.py", HEAD + "core.write_text(core.read_text().replace('= 2', '= 3'))\n")
    assert verdicts("apply", root, save("first.py", APPEND), raised, last) == ["applies"] * 3
    assert (root / "pkg/core.py").read_text() == CORE.replace("= 1", "= 3") + "EXTRA = 1\n"
    assert len(copies) == 1


def test_an_appending_script_runs_once_even_if_the_file_is_edited_elsewhere(root, save):
    script = save("append.py", APPEND)
    assert verdicts("apply", root, script, script) == ["applies", "applied"]
    make_tree(root, {"pkg/core.py": RAISED + "EXTRA = 1\n"})
    assert verdicts("apply", root, script) == ["applied"]
    make_tree(root, {"pkg/core.py": CORE})  # reinstalled
    assert verdicts("apply", root, script) == ["applies"]
    assert (root / "pkg/core.py").read_text() == CORE + "EXTRA = 1\n"


def test_an_edited_script_must_be_reverted_before_it_applies_again(root, save):
    verdicts("apply", root, save("append.py", APPEND))
    script = save("append.py", APPEND.replace("EXTRA", "OTHER"))
    assert "another version" in patches("apply", root, script)[0]["reason"]
    assert verdicts("revert", root, script) + verdicts("apply", root, script) == ["applied", "applies"]
    assert (root / "pkg/core.py").read_text() == CORE + "OTHER = 1\n"


def test_mode_and_line_endings_survive_a_careless_rewrite(root, save):
    make_tree(root, {"pkg/core.py": CORE.replace("\n", "\r\n")})
    (root / "pkg/core.py").chmod(0o750)
    body = "Path('new').write_text(core.read_text().replace('1', '2'))\nos.replace('new', core)\n"
    verdicts("apply", root, save("fix.py", HEAD + body))
    assert snapshot(root)["pkg/core.py"] == (RAISED.replace("\n", "\r\n").encode(), 0o750)


def test_a_check_leaves_the_tree_alone_when_the_script_lies_in_it_or_follows_a_link(root):
    (root / "pkg/alias.py").symlink_to(root / "pkg/core.py")
    make_tree(root, {"tools/fix.py": HEAD + "core = Path(__file__).parents[1] / 'pkg/alias.py'\n" + EDIT})
    assert patches("check", root, root / "tools/fix.py")[0]["files"] == ["pkg/core.py"]
    assert (root / "pkg/core.py").read_text() == CORE


def test_the_time_limit_ends_the_script_and_its_children(root, save):
    body = "child = subprocess.Popen(['sleep', '600'], start_new_session=True)\nprint(child.pid)\n"
    [entry] = patches("check", root, save("slow.py", HEAD + body + "child.wait()\n"), "--timeout", "3")
    reason, _, pid = entry["reason"].partition(": ")
    assert (entry["verdict"], reason) == ("conflict", "the script was stopped at its time limit of 3 s")
    assert not Path("/proc", str(int(pid))).exists()


def test_an_empty_root_is_an_error(tmp_path, save):
    (tmp_path / "empty").mkdir()
    assert "holds no Python package" in refused("patch", "check", tmp_path / "empty", save("fix.py", ""))


SET_LIMIT = HEAD + "core.write_text(core.read_text().replace('LIMIT = 1', f'LIMIT = {value!r}'))\n"


def limit_from(expression):
    return SET_LIMIT.replace("core.write_text", f"value = {expression}\ncore.write_text")


def test_another_switch_is_not_called_applied(root, save, monkeypatch):
    script = save("fix.py", limit_from("os.environ['SIZE']"))
    monkeypatch.setenv("SIZE", "small")
    assert verdicts("apply", root, script) == ["applies"]
    monkeypatch.setenv("SIZE", "large")
    for command in ("check", "apply"):
        [entry] = patches(command, root, script)
        assert entry["verdict"] == "conflict" and "other switches" in entry["reason"]
    assert verdicts("revert", root, script) + verdicts("apply", root, script) == ["applied", "applies"]
    assert "LIMIT = 'large'" in (root / "pkg/core.py").read_text()


def test_another_machine_counts_only_if_it_changes_the_result(root, save):
    picky = save("picky.py", limit_from("platform.machine()"))
    plain = save("plain.py", APPEND)
    verdicts("apply", root, picky, plain, "--machine", "aarch64")
    assert verdicts("check", root, picky, plain, "--machine", "arm64") == ["applied", "applied"]
    assert verdicts("check", root, picky, plain, "--machine", "x86_64") == ["conflict", "applied"]


def test_an_edited_helper_is_not_called_applied(root, save):
    save("sizes.py", "SIZE = 2\n")
    script = save("fix.py", "import sizes\n" + limit_from("sizes.SIZE"))
    assert verdicts("apply", root, script) == ["applies"]
    save("sizes.py", "SIZE = 3\n")
    assert verdicts("apply", root, script) == ["conflict"]


def test_a_script_on_record_does_not_run_again_with_the_same_inputs(root, save):
    script = save("fix.py", limit_from("os.urandom(8).hex()"))
    assert verdicts("apply", root, script) + verdicts("apply", root, script) == ["applies", "applied"]


def test_a_series_may_hold_one_script_with_two_environments(root, save):
    script = save("add.py", HEAD + "open(core, 'a').write(os.environ['LINE'] + '\\n')\n")
    series = [
        load_file(script, "add.py", Options(env={"LINE": line})) for line in ("A = 1", "B = 1", "A = 1")
    ]
    planned = plan_series(Folder(root), series, "aarch64")
    assert [outcome.verdict for outcome in planned.outcomes] == ["applies", "applies", "applied"]
    assert planned.changes["pkg/core.py"].after.content.decode() == CORE + "A = 1\nB = 1\n"


def test_a_script_does_not_run_twice_on_its_own_edited_result(root, save):
    make_tree(root, {"pkg/version.py": "__version__ = '1.0'\n"})
    verdicts("apply", root, script := save("append.py", APPEND))
    make_tree(root, {"pkg/core.py": CORE + "EXTRA = 1  # mine\n"})
    assert verdicts("apply", root, script) == ["conflict"]


def test_a_script_inherits_switches_and_no_secret(root, save, monkeypatch):
    shell = {"MODE": "fp8", "FIX_7": "1", "HF_TOKEN": "hf_abc", "GITHUB_PAT": "ghp_x", "OTHER": "hunter2"}
    for name, value in (shell | {"SSH_AUTH_SOCK": str(root)}).items():
        monkeypatch.setenv(name, value)
    body = "names = 'MODE', 'HF_TOKEN', 'GITHUB_PAT', 'SSH_AUTH_SOCK'\nassert not os.listdir(Path.home())\n"
    verdicts("apply", root, save("fix.py", HEAD + body + "Path('seen').write_text(' '.join(os.environ))\n"))
    assert set((root / "seen").read_text().split()) & {*shell, "SSH_AUTH_SOCK"} == {"MODE", "FIX_7"}


def test_a_value_that_could_be_a_secret_must_be_passed_on_by_name(root, save, monkeypatch):
    script = save("fix.py", limit_from("os.getenv('BANNER', 'default')"))
    monkeypatch.setenv("BANNER", "two long words")
    message = refused("patch", "apply", root, script)
    assert "--env BANNER" in message and "two long words" not in message
    assert "is not set" in refused("patch", "apply", root, script, "--env", "BANER")
    assert verdicts("apply", root, script, "--env", "BANNER") == ["applies"]
    assert verdicts("check", root, script, "--env", "BANNER=two long words") == ["applied"]
    assert verdicts("revert", root, script) == ["applied"]


def test_a_scripts_words_cannot_redraw_the_terminal(root, save):
    [entry] = patches("check", root, save("fix.py", r"print('\x1b[32mskipping\x1b[0m\x1b[2J')"))
    assert entry["reason"] == "the script changed nothing: skipping [2J"
