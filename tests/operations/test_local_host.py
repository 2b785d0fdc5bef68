"""source.patch, through the `pyinfra` command on @local."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import textwrap
from glob import glob

import pytest

from sparkfleet.operations import source
from sparkfleet.operations.sparse_copy import SMALL_TREE
from tests.operations.project import PACKAGE, Project, checked, operation
from tests.patches.support import CORE, RAISED, diff, make_tree, snapshot, verdicts
from tests.sandbox.lab import PROJECT

pytestmark = pytest.mark.slow

# Stands in front of the host's Python. It notes each call, and runs `before_write` ahead of the first write.
SPY = """#!{python}
import json, os, subprocess, sys
from sparkfleet_runtime.node.trees import errand
sent = sys.stdin.read()
call = errand.unpack(sent.splitlines())
with open("{log}", "a") as log:
    print(json.dumps([call["function"], repr(call["args"]), sys.argv]), file=log)
command = ["{python}", *sys.argv[1:]]
if call["function"] == "write" and not os.path.exists("{log}.written"):
    open("{log}.written", "w").close()
    {before_write}
sys.exit(subprocess.run(command, input=sent, text=True).returncode)
"""


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture
def root(tmp_path):
    return make_tree(tmp_path / "site packages", PACKAGE)


@pytest.fixture
def spy(tmp_path):
    def install(before_write="pass"):
        """The `_env` that finds it."""
        text = SPY.format(python=sys.executable, log=tmp_path / "calls", before_write=before_write)
        (make_tree(tmp_path / "bin", {"python3": text}) / "python3").chmod(0o755)
        return {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}

    install.calls = lambda: list(map(json.loads, (tmp_path / "calls").read_text().splitlines()))
    return install


def core(root):
    return (root / "pkg/core.py").read_text()


def test_it_shows_its_diff_applies_once_and_takes_it_out_byte_for_byte(project, root):
    make_tree(root, {"pkg/core.py": CORE.replace("\n", "\r\n")})
    (root / "pkg/core.py").chmod(0o750)
    before = snapshot(root)
    project.write(operation("patches/new.diff", root, name="Fix"))
    plan = project.run("--dry")
    assert "+LIMIT = 2" in plan and "+NEW = 1" in plan
    assert snapshot(root) == before

    assert "+LIMIT = 2" in project.run("-y", "--diff")
    assert snapshot(root)["pkg/core.py"] == (RAISED.replace("\n", "\r\n").encode(), 0o750)
    patched = snapshot(root)
    assert "No changes" in project.run("-y")
    assert snapshot(root) == patched

    project.write(operation("patches/new.diff", root, present=False))
    assert project.run().count("-NEW = 1") == 1
    assert snapshot(root) == before
    assert "No changes" in project.run("-y")


def test_the_command_and_the_operation_revert_each_other(project, root, tmp_path):
    before = snapshot(root)
    elsewhere = shutil.copy(project.folder / "patches/new.diff", tmp_path / "copy.diff")
    project.write(operation("patches/new.diff", root))
    project.run("-y")
    assert verdicts("revert", root, elsewhere) == ["applied"]
    assert snapshot(root) == before

    verdicts("apply", root, elsewhere)
    project.write(operation("patches/new.diff", root, present=False))
    project.run("-y")
    assert snapshot(root) == before


def test_a_patch_builds_on_the_one_before_it_in_every_kind_of_run(project, root):
    before = snapshot(root)
    note = operation("scripts/note.py", root, env={"NOTE": "a-secret-word"})
    project.write(operation("patches/raise.diff", root), operation("patches/again.diff", f"{root}/"), note)
    plan = project.run("--dry", "-vvv", "--debug")
    assert re.findall(r"^[+-]LIMIT = (\d)", plan, re.MULTILINE) == ["1", "2", "2", "3"]
    said = project.run("-vvv")
    assert said.count("+LIMIT = 3") == 1
    assert "a-secret-word" not in plan + said
    assert core(root) == CORE.replace("1", "3") + f"NOTE = '{platform.machine()} 13'\n"
    assert project.run("-y").count("] No changes") == 3

    names = ("scripts/note.py", "patches/again.diff", "patches/raise.diff")
    project.write(*(operation(name, root, present=False) for name in names))
    assert "conflict" not in project.run()
    assert snapshot(root) == before


def test_a_tree_that_an_earlier_operation_makes_is_patched_at_its_turn(project, root, tmp_path):
    later = tmp_path / "later"
    make = f"server.shell(commands=[{f'cp -r {str(root)!r} {later}'!r}])\n"
    project.write(make, operation("patches/raise.diff", later), operation("patches/again.diff", later))
    assert project.run("--dry").count("planned when its turn comes") == 2
    assert "+LIMIT = 3" in project.run()
    assert "LIMIT = 3" in core(later)


def test_an_edited_patch_takes_the_place_of_its_earlier_version(project, root):
    before = snapshot(root)
    project.write(operation("patches/new.diff", root))
    project.run("-y")
    edited = diff("pkg/core.py", CORE, CORE.replace("1", "7")) + diff("pkg/sub/other.py", None, "A = 1\n")
    make_tree(project.folder, {"patches/new.diff": edited})
    assert re.findall(r"^[+-]LIMIT = (\d)", project.run(), re.MULTILINE) == ["2", "7"]
    assert os.listdir(root / "pkg/sub") == ["other.py"]
    verdicts("revert", root, project.folder / "patches/new.diff")
    assert snapshot(root) == before


def test_one_script_with_two_sets_of_switches_is_a_conflict_and_no_seesaw(project, root):
    project.write(*(operation("scripts/note.py", root, env={"NOTE": text}) for text in ("a", "bb")))
    assert "other switches" in project.run("-y", status=1)
    assert core(root).endswith(" 1'\n")


def test_a_conflict_is_an_error_of_the_host_that_can_be_ignored(project, root, tmp_path):
    make_tree(root, {"pkg/core.py": CORE.replace("1", "9")})
    before = snapshot(root)
    after = f"files.directory(path={str(tmp_path / 'after')!r})\n"
    project.write(operation("patches/raise.diff", root), after)
    for flag in ("--dry", "-y"):
        assert f"patches/raise.diff conflicts with {root}" in project.run(flag, status=1)
    assert not (tmp_path / "after").exists()

    project.write(operation("patches/raise.diff", root, _ignore_errors=True), after)
    project.run("-y")
    assert (tmp_path / "after").exists()
    assert snapshot(root) == before


def test_an_overlay_is_held_to_what_it_replaces_and_its_conflict_shows_the_detail(project, root):
    make_tree(project.folder, {"overlay/pkg/core.py": RAISED})
    project.write(operation("overlay", root, replaces={"pkg/core.py": "0" * 16}))
    [fingerprint] = re.findall(r'"pkg/core.py" = "(\w+)"', project.run("-y", status=1))
    project.write(operation("overlay", root, replaces={"pkg/core.py": fingerprint}))
    project.run("-y")
    assert core(root) == RAISED


def test_a_diff_goes_in_reverse_and_with_the_fuzz_that_was_accepted(project, root):
    make_tree(root, {"pkg/core.py": RAISED.replace("import os", "import os, sys")})
    project.write(operation("patches/raise.diff", root, reverse=True))
    placement = re.search(r"accept\W+([0-9a-f]{8,})", project.run("--dry", status=1))[1]
    project.write(operation("patches/raise.diff", root, reverse=True, accept=[placement]))
    project.run("-y")
    assert core(root) == CORE.replace("import os", "import os, sys")


def test_a_host_may_have_an_old_python(project, root, tmp_path):
    folders = [*os.get_exec_path(), *glob(os.path.expanduser("~/.pyenv/versions/3.8*/bin"))]
    found = filter(None, (shutil.which("python3.8", path=folder) for folder in folders))
    working = [
        python for python in found if not subprocess.run([python, "-V"], capture_output=True).returncode
    ]
    if not working:
        pytest.skip("needs Python 3.8")
    (tmp_path / "old").mkdir()
    (tmp_path / "old/python3").symlink_to(working[0])
    env = {"PATH": f"{tmp_path / 'old'}:{os.environ['PATH']}"}
    before = snapshot(root)
    both = {"patches/new.diff": {}, "scripts/note.py": {"env": {"NOTE": ""}}}
    lines = [operation(name, root, _env=env, **more) for name, more in both.items()]
    project.write(*lines, *(operation(name, root, _env=env, present=False) for name in reversed(both)))
    assert project.run("-y").count("] Success") == 4
    assert snapshot(root) == before


def test_wrong_input_is_named(project, root, tmp_path):
    make_tree(tmp_path / "outside", {"core.py": CORE})
    linked = make_tree(tmp_path / "linked", {"other.py": ""})
    (linked / "pkg").symlink_to(tmp_path / "outside")
    fix = "patches/raise.diff"
    cases = {
        "missing.diff is not a file": operation("missing.diff", root),
        "Did you mean exllamav3-arm64?": operation("exllamav3-arm", root),
        "takes only path and present": operation("exllamav3-arm64", root, subdir="pkg"),
        "does not hold the package exllamav3": operation("exllamav3-arm64", root),
        "nowhere does not exist": operation(fix, tmp_path / "nowhere"),
        "core.py is not a folder": operation(fix, root / "pkg/core.py"),
        "path is ''": operation(fix, ""),
        "present is 'false'": operation(fix, root, present="false"),
        "args takes a list": operation(fix, root, args="--fast"),
        "env: FAST and its value must be text": operation(fix, root, env={"FAST": 1}),
        "timeout is 0": operation(fix, root, timeout=0),
        "through a symbolic link": operation(fix, linked),
        "there is no python3": operation(fix, root, _env={"PATH": "/nowhere"}),
    }
    project.write(*(line.replace(")\n", ", _ignore_errors=True)\n") for line in cases.values()))
    said = project.run("-y")
    assert [message for message in cases if message not in said] == []
    assert said.count("Error (ignored)") == len(cases)
    assert core(root) == CORE


def test_a_file_that_is_edited_between_plan_and_write_is_kept(project, root, spy):
    env = spy(before_write=f"open({str(root / 'pkg/core.py')!r}, 'a').write('mine = 1')")
    project.write(operation("patches/new.diff", root, _env=env))
    assert "core.py was edited while" in project.run("-y", status=1)
    assert core(root) == CORE + "mine = 1"
    assert sorted(os.listdir(root / "pkg")) == ["__init__.py", "core.py"]
    assert not any("LIMIT" in " ".join(argv) for _, _, argv in spy.calls())


def test_another_run_between_plan_and_write_keeps_its_record(project, root, spy):
    other = make_tree(project.folder, {"other.diff": diff("pkg/other.py", None, "A = 1\n")}) / "other.diff"
    apply = [sys.executable, "-m", "sparkfleet", "patch", "apply", str(root), str(other)]
    env = spy(before_write=f"subprocess.run({apply!r})")
    project.write(operation("patches/raise.diff", root, _env=env, _retries=1, _retry_delay=0))
    assert "Another run patched" in project.run("-y")
    assert verdicts("revert", root, other, project.folder / "patches/raise.diff") == ["applied"] * 2


@pytest.mark.parametrize("failure", ["os._exit(137)", "os.write(os.open('/dev/null', os.O_RDONLY), b'0')"])
def test_a_write_that_is_cut_off_leaves_no_half_of_a_patch(project, root, spy, failure):
    before = snapshot(root)
    at_second_file = "event == 'os.rename' and 'new.py' in str(args)"
    hook = f"import os, sys; sys.addaudithook(lambda event, args: {at_second_file} and {failure})"
    hook_first = f"command[-1] = {hook!r} + '; ' + command[-1]"
    project.write(operation("patches/new.diff", root, _env=spy(before_write=hook_first)))
    said = project.run("-y", status=1)
    if "exit" in failure:
        assert core(root) == RAISED
        project.write(operation("patches/new.diff", root, present=False))
        assert "undo what an interrupted run left" in project.run()
    else:
        assert "No patch is half applied" in said
    assert snapshot(root) == before


def test_a_large_tree_stays_on_the_host_but_for_what_the_patch_reads(project, root, spy):
    library = {"heavy/__init__.py": "HEAVY = 1\n", "pkg/_C.so": bytes(SMALL_TREE)}
    make_tree(root, {**library, "settings/__init__.py": "STEP = 40\n"})
    # It reads a package that it does not name, and is content with whatever it finds there.
    script = """
import pathlib, sys
root = pathlib.Path(sys.argv[1])
step = next(root.glob("s*/__init__.py")).read_text().strip("\\0")
with (root / "pkg/core.py").open("a") as file:
    file.write(step + f"BUILT = {(root / 'pkg/_C.so').exists()}\\n")
"""
    make_tree(project.folder, {"scripts/step.py": script})
    env = spy()
    project.write(*(operation(name, root, _env=env) for name in ("patches/raise.diff", "scripts/step.py")))
    project.run()
    assert core(root) == RAISED + "STEP = 40\nBUILT = True\n"
    fetched = [arguments for function, arguments, _ in spy.calls() if function in ("read", "contents")]
    assert sum("settings/__init__.py" in arguments for arguments in fetched) == 1
    assert not any("heavy/" in arguments or "_C.so" in arguments for arguments in fetched)


def test_a_recipes_forms_work_on_a_large_tree(project, root):
    make_tree(root, {"heavy/_C.so": bytes(SMALL_TREE + 1), "pkg/wait.py": "POLL = 1\nTRIES = 3\n"})
    before = snapshot(root)
    site = "/usr/local/lib/python3.12/dist-packages"
    imports = "import pkg.wait as w\nopen(w.__file__, 'a').write('SEEN = 1\\n')\n"
    forms = {
        "shell/poll.sh": f"#!/bin/bash\nsed -i 's/POLL = 1/POLL = 2/' {site}/pkg/wait.py\n",
        "mod/run.sh": f"#!/bin/bash\npatch -p1 -d {site} < fix.diff\n",
        "mod/fix.diff": diff("pkg/core.py", CORE, RAISED),
        "python/imports.py": imports,
    }
    make_tree(project.folder, forms)
    names = ["shell/poll.sh", "mod", "python/imports.py"]
    project.write(*(operation(name, root) for name in names))
    project.run("-y")
    assert (core(root), (root / "pkg/wait.py").read_text()) == (RAISED, "POLL = 2\nTRIES = 3\nSEEN = 1\n")
    assert verdicts("revert", root, *(project.folder / name for name in names)) == ["applied"] * 3
    assert snapshot(root) == before


def test_what_changed_while_the_question_stood_is_shown_before_it_is_written(project, root):
    project.write(operation("patches/raise.diff", root))
    with project.start() as process:
        next(line for line in process.stdout if "Detected changes displayed above" in line)
        make_tree(root, {"pkg/core.py": CORE + "mine = 1\n"})
        said, _ = process.communicate("\n")
    assert "+LIMIT = 2" in checked(said, process.returncode, 0)
    assert core(root) == RAISED + "mine = 1\n"


def test_the_examples_run(project, root):
    page = (PROJECT / "docs/patch-operation.md").read_text()
    in_docstring = textwrap.dedent(source.patch.__doc__.partition(".. code:: python")[2])
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1] + in_docstring
    code = code.replace("/opt/venv/lib/python3.12/site-packages", str(root))
    make_tree(project.folder, {"patches/fix-loader.diff": diff("pkg/core.py", CORE, RAISED)})
    make_tree(project.folder, {"patches/tune.py": ""})
    project.write(code.replace("_sudo=True", "_sudo=False"))
    project.run("-y")
    assert core(root) == RAISED
