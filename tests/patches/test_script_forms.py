"""Scripts and run.sh folders in the forms that recipes for containers have, taken unchanged."""

import hashlib
import json
import sys

import pytest

from sparkfleet.patches.kinds.catalog import load_file
from sparkfleet.patches.kinds.options import Options
from sparkfleet.patches.kinds.scripts.script import is_script
from sparkfleet.patches.stacks import plan_cache
from sparkfleet.patches.stacks.series import changes_by_source, plan_stack
from sparkfleet.site.stack import load_stack
from tests.patches import releases
from tests.patches.support import CORE, RAISE, RAISED, diff, make_tree, patches, snapshot, verdicts
from tests.sources.tiny import write_stack, write_wheel

SITE = "/usr/local/lib/python3.12/dist-packages"
VENV = "/opt/venv/lib/python3.11/site-packages"
HEAD = "import argparse, glob, os, shutil, site, subprocess, sys, sysconfig\nfrom pathlib import Path\n"
EDIT = "\ncore = Path(core)\ncore.write_text(core.read_text().replace('LIMIT = 1', 'LIMIT = 2'))\n"
SED = "sed -i 's/LIMIT = 1/LIMIT = 2/'"
MISFIT = diff("pkg/other.py", "A = 7\n", "A = 8\n")

PYTHON = {
    "fixed": f"core = '{SITE}/pkg/core.py'",
    "venv": f"core = '{VENV}/pkg/core.py'",
    "debian": "core = '/usr/lib/python3/dist-packages/pkg/core.py'",
    "glob": "[core] = glob.glob('/usr/local/lib/python3.*/dist-packages/pkg/core.py')",
    "search": "[core] = Path('/usr/local/lib').rglob('pkg/core.py')",
    "pieces": "core = Path('/opt', 'env', 'lib', 'python' + '3.13', 'site-packages', 'pkg/core.py')",
    "checkout": "core = '/workspace/pkg/pkg/core.py'",
    "checkout-folder": "core = Path('/workspace/pkg') / 'pkg' / 'core.py'",
    "package-folder": "core = Path('/app/pkg') / 'core.py'",
    "import": "import pkg.core\ncore = pkg.core.__file__",
    "find-spec": "import importlib.util\ncore = importlib.util.find_spec('pkg.core').origin",
    "metadata": "import importlib.metadata as m\ncore = m.distribution('pkg').locate_file('pkg/core.py')",
    "site": "core = site.getsitepackages()[0] + '/pkg/core.py'",
    "sysconfig": "core = sysconfig.get_path('purelib') + '/pkg/core.py'",
    "optional-site": f"core = (sys.argv[1:] or ['{SITE}'])[0] + '/pkg/core.py'",
    "optional-package": f"core = (sys.argv[1:] or ['{SITE}/pkg'])[0] + '/core.py'",
    "optional-file": f"core = (sys.argv[1:] or ['{SITE}/pkg/core.py'])[0]",
    "optional-or-import": "import pkg\ncore = (sys.argv[1:] or pkg.__path__)[0] + '/core.py'",
    "variable": f"core = os.getenv('PKG_ROOT', '{SITE}/pkg') + '/core.py'",
    "no-argument": "argparse.ArgumentParser().parse_args()\ncore = 'pkg/core.py'",
    "required-argument": f"core = sys.argv[1] + '/pkg/core.py'\nprint('usually {SITE}')",
    "backups": f"core = '{SITE}/pkg/core.py'\nshutil.copy2(core, core + '.bak')\nopen('/tmp/fix.log', 'w')",
    "tries-a-name": "import pkg.gpu\nfrom pkg import Device\nassert not hasattr(pkg.gpu, 'Cpu')\n"
    "core = 'pkg/core.py'",
    "compiles": f"import py_compile\ncore = '{SITE}/pkg/core.py'\npy_compile.compile(core, doraise=True)",
    "programs": f"core = '{SITE}/pkg/core.py'\nsubprocess.run(['grep', '-q', 'LIMIT', core], check=True)",
}
SHELL = {
    "fixed": f"{SED} {SITE}/pkg/core.py",
    "variable": f'ROOT="${{PKG_ROOT:-{VENV}/pkg}}"\n{SED} "$ROOT"/core.py',
    "optional-file": f'{SED} "${{1:-{SITE}/pkg/core.py}}"',
    "required-argument": f'{SED} "$1/pkg/core.py"',
    "action": f'[ "${{1:-patch}}" = patch ]\n{SED} {SITE}/pkg/core.py',
    "cwd": f"{SED} pkg/core.py",
    "glob": f"{SED} /usr/local/lib/python3*/dist-packages/pkg/core.py",
    "pieces": f'V=/opt/venv\n. "$V/bin/activate"\n{SED} "$V"/lib/python3.12/site-packages/pkg/core.py',
    "version": "V=$(python3 -c 'import sys; print(sys.version_info[1])')\n"
    f"{SED} /usr/local/lib/python3.$V/dist-packages/pkg/core.py",
    "find": f"{SED} \"$(find / -path '*/pkg/core.py' 2>/dev/null | head -1)\"",
    "find-in-several": f"{SED} $(find /opt /usr/local/lib /usr/lib -path '*/pkg/core.py')",
    "find-in-a-venv": f"{SED} $(find -L /opt/venv -path '*/pkg/core.py')",
    "checkout": f"cd /workspace/pkg\n{SED} pkg/core.py",
    "import": f"{SED} \"$(/usr/bin/python3 -c 'import pkg; print(pkg.__path__[0])')/core.py\"",
    "pip-show": f"{SED} \"$(pip show pkg | awk '/^Location/ {{print $2}}')/pkg/core.py\"",
    "python-m-pip": f"{SED} \"$(python -m pip show pkg | sed -n 's/Location: //p')/pkg/core.py\"",
    "heredoc": f"python3 - <<'PY'\n{HEAD}core = '{SITE}/pkg/core.py'{EDIT}PY",
    "sudo": f'[ "$(uname -m)" = aarch64 ]\nsudo -E {SED} {SITE}/pkg/core.py',
    "backups": f"cd {SITE}/pkg\ncp core.py core.py.before_fix\nsed -i.bak s/1/2/ core.py\n"
    "python3 -m compileall .",
    "cache": f"CACHE=/root/.cache/vllm\n[[ $CACHE != /r??t/* ]]\n{SED} {SITE}/pkg/core.py",
    "tmp": f"cat > /tmp/limit.diff <<'END'\n{RAISE}END\npatch -b -p1 -d {SITE} < /tmp/limit.diff",
}
MODS = {
    "patch": f"patch -p1 -d {SITE} < fix.patch",
    "patch-from-the-top": "patch -p1 -d / < whole.patch",
    "git-apply": f'HERE="$(cd "$(dirname "$0")" && pwd)"\ncd {SITE}\ngit apply --check "$HERE/fix.patch"\n'
    'git apply "$HERE/fix.patch"',
    "one-file": f"patch {SITE}/pkg/core.py fix.patch",
    "copy": f"cp -a files/. {SITE}/",
    "helpers": 'bash "$(dirname "${BASH_SOURCE[0]}")/step.sh"',
    "python-helper": "python3 step.py",
    "image-folder": f"git -C {SITE} apply /opt/recipe/fix.patch",
    "image-variable": f'FILES=/opt/recipe/files\npatch -p1 -d {SITE} < "$FILES/fix.patch"',
    "image-pattern": f"cd {SITE}\npatch -p1 < /workspace/patches/fi*.patch",
    "image-helper": "bash /opt/recipe/step.sh",
    "second-way": f"patch -p3 --batch -d {SITE} < fix.patch || patch -p1 -d {SITE} < fix.patch",
    "twice": f"for n in 1 2; do patch -N -p1 -d {SITE} < fix.patch || echo already; done",
}
# These rely on the files beside them, and some on starting in their own folder.
PYTHON_WITH_FILES = {
    "copy": f"shutil.copy('files/pkg/core.py', '{SITE}/pkg')",
    "import": "import pkg\nshutil.copy('./files/pkg/core.py', pkg.__path__[0])",
    "root": "shutil.copy('files/pkg/core.py', sys.argv[1] + '/pkg')",
    "optional": f"open('{SITE}/pkg/core.py', 'a').close()\nopen('notes.log', 'w')\n"
    f"if os.path.isdir('files'):\n    shutil.copytree('files', '{SITE}', dirs_exist_ok=True)",
    "pattern": f"for name in glob.glob('fi*.patch'):\n    os.system('patch -p1 -d {SITE} <' + name)",
    "shell-helper": "subprocess.run(['bash', 'step.sh'], check=True)",
    "shell-helper-by-file": "subprocess.run(['sh', Path(__file__).with_name('step.sh')], check=True)",
    "tree-and-file": "shutil.copy(Path(__file__).parent / 'files/pkg/core.py', 'pkg/core.py')",
    "only-mentions": f"print('like fix.patch, in {SITE}')\ncore = 'pkg/core.py'{EDIT}",
}
BESIDE = {
    "fix.patch": RAISE,
    "whole.patch": diff(f"{SITE[1:]}/pkg/core.py", CORE, RAISED),
    "files/pkg/core.py": RAISED,
    "files/.DS_Store": "",
    "step.sh": f"{SED} {SITE}/pkg/core.py\n",
    "step.py": f"{HEAD}core = '{SITE}/pkg/core.py'{EDIT}",
}


@pytest.fixture
def root(root):
    """Like vLLM, the package imports what the controller lacks."""
    files = {
        "pkg/__init__.py": "__version__ = '1.0'\nfrom .gpu import Device\n",
        "pkg/gpu.py": "import a_gpu_library\n\nDevice = a_gpu_library.Device\n",
        "pkg/other.py": "A = 1\n",
        "pkg-1.0.dist-info/METADATA": "Name: pkg\nVersion: 1.0\n",
    }
    return make_tree(root, files)


def raises_the_limit(root, script, *options):
    before = snapshot(root)
    [entry] = patches("apply", root, script, "--machine", "aarch64", *options)
    assert (entry["verdict"], entry["files"]) == ("applies", ["pkg/core.py"]), entry["reason"]
    assert (root / "pkg/core.py").read_text() == RAISED
    assert verdicts("apply", root, script, "--machine", "aarch64", *options) == ["applied"]
    assert verdicts("revert", root, script) == ["applied"]
    assert snapshot(root) == before


def conflict(root, script):
    before = snapshot(root)
    [entry] = patches("apply", root, script)
    assert entry["verdict"] == "conflict", entry["reason"]
    assert snapshot(root) == before
    return entry["reason"]


def mod(tmp_path, body, files=BESIDE, name="mod"):
    return make_tree(tmp_path / "mods" / name, {"run.sh": f"#!/bin/bash\nset -eu\n{body}\n", **files})


@pytest.mark.parametrize("form", PYTHON)
def test_a_python_script_finds_the_copy(root, save, form):
    raises_the_limit(root, save("fix.py", HEAD + PYTHON[form] + EDIT))


@pytest.mark.parametrize("form", SHELL)
def test_a_shell_script_finds_the_copy(root, save, form):
    raises_the_limit(root, save("fix.sh", f"#!/usr/bin/env bash\nset -eu\n{SHELL[form]}\n"))


@pytest.mark.parametrize("form", MODS)
def test_a_folder_with_a_run_sh_is_one_patch(root, tmp_path, form):
    folder = mod(tmp_path, MODS[form])
    before = snapshot(folder)
    raises_the_limit(root, folder)
    assert snapshot(folder) == before


@pytest.mark.parametrize("form", PYTHON_WITH_FILES)
def test_a_python_script_finds_the_files_beside_it(root, tmp_path, form):
    folder = make_tree(tmp_path / "mod", {"main.py": HEAD + PYTHON_WITH_FILES[form], **BESIDE})
    before = snapshot(folder)
    raises_the_limit(root, folder / "main.py")
    assert snapshot(folder) == before


def test_a_python_script_in_the_tree_starts_its_shell_helper(root):
    script = HEAD + PYTHON_WITH_FILES["shell-helper-by-file"]
    make_tree(root, {"tools/main.py": script, "tools/step.sh": BESIDE["step.sh"]})
    raises_the_limit(root, root / "tools/main.py")


def test_a_python_script_that_goes_on_after_its_shell_helper_failed_is_a_conflict(root, tmp_path):
    files = {"main.py": f"{HEAD}os.system('bash step.sh')\ncore = '{SITE}/pkg/core.py'{EDIT}"}
    files["step.sh"] = f"{SED} {SITE}/pkg/moved.py\n"
    assert "can't read pkg/moved.py" in conflict(root, make_tree(tmp_path / "mod", files) / "main.py")


def test_a_failure_is_not_covered_by_another_try_without_its_files(root, tmp_path):
    step = f"if os.path.exists('misfit.patch'):\n    os.system('patch -p1 -d {SITE} < misfit.patch')\n"
    files = {"main.py": f"{HEAD}{step}core = '{SITE}/pkg/core.py'{EDIT}", "misfit.patch": MISFIT}
    assert "does not fit pkg/other.py" in conflict(root, make_tree(tmp_path / "mod", files) / "main.py")


def test_a_conflict_names_what_the_tree_lacks_and_not_the_file_beside_the_script(root, tmp_path):
    script = f"{HEAD}open('fix.patch')\nopen(sys.argv[1] + '/pkg/moved.py')"
    folder = make_tree(tmp_path / "mod", {"main.py": script, **BESIDE})
    assert "pkg/moved.py" in conflict(root, folder / "main.py")


def test_what_the_package_logs_on_import_is_not_taken_for_its_path(root, save):
    logs = "import logging, sys\nlogging.basicConfig(stream=sys.stdout)\nlogging.warning('no GPU')\n"
    make_tree(root, {"pkg/__init__.py": logs})
    raises_the_limit(root, save("fix.sh", f"set -e\n{SHELL['import']}\n"))


def test_a_script_that_needs_a_file_as_its_argument_is_told_how_to_get_it(root, save):
    script = save("fix.py", f"{HEAD}core = sys.argv[1]{EDIT}")
    assert "Give its own with `args` or --arg" in conflict(root, script)
    raises_the_limit(root, script, "--arg", "pkg/core.py")


def test_a_run_sh_that_names_no_place_works_on_the_tree_around_it(root, tmp_path):
    raises_the_limit(root, mod(tmp_path, 'patch -p1 < "$(dirname "$0")/fix.patch"', {"fix.patch": RAISE}))


@pytest.mark.parametrize("name", ["hotfix", "FIX.SH", "fix.bash"])
def test_a_shell_script_as_windows_saves_it(root, save, name):
    text = f"\ufeff#!/bin/sh -e\n\n{SED} \\\n  {SITE}/pkg/core.py\n"
    raises_the_limit(root, save(name, text.replace("\n", "\r\n")))


def test_a_folder_as_windows_saves_it(root, tmp_path):
    files = {"run.sh": f"cd {SITE}\ngit apply $OLDPWD/fix.patch\n", "fix.patch": RAISE}
    saved = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in files.items()}
    raises_the_limit(root, make_tree(tmp_path / "mod", saved))


def test_a_shell_script_in_the_tree_finds_its_way_from_there(root):
    make_tree(root, {"tools/fix.sh": f'test -d {SITE}/pkg\r\n{SED} "$(dirname "$0")/../pkg/core.py"\r\n'})
    raises_the_limit(root, root / "tools/fix.sh")


def test_a_folder_beside_a_script_is_not_taken_for_the_package(root, save):
    save("pkg/core.py", CORE)
    raises_the_limit(root, save("fix.sh", SHELL["cwd"]))


def test_a_stack_takes_a_folder_and_a_script_with_arguments(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "cache"))
    wheel = write_wheel(tmp_path, "pkg", "1.0", {"pkg/__init__.py": "", "pkg/core.py": CORE})
    folder = mod(tmp_path, MODS["patch"]).parent
    make_tree(folder, {"add.sh": 'echo "B = 1" >> "$1"\n'})
    tables = '[[patches]]\npath = "mod"\nsource = "pkg"\n'
    tables += f'[[patches]]\npath = "add.sh"\nsource = "pkg"\nargs = ["{SITE}/pkg/core.py"]\n'
    planned = plan_stack(load_stack(write_stack(folder, [wheel], tables=tables)))
    assert changes_by_source(planned)["pkg"]["pkg/core.py"].after.content.decode() == RAISED + "B = 1\n"


def test_what_is_no_script(save):
    assert not is_script(save("fix.patch", "#!/bin/sh\n" + RAISE))
    assert not is_script(save("overlay/pkg/core.py", CORE).parents[1])
    assert is_script(save("fix", "#!/usr/bin/env python3.12\n"))


def test_arguments_and_variables_lead_to_the_copy(root, save):
    script = save("fix.sh", f'[ "$1" = --file ] && [ -d "$PKG" ] && {SED} "$2"\n')
    options = ["--arg=--file", "--arg", f"{VENV}/pkg/core.py", "--env", f"PKG={SITE}/pkg"]
    raises_the_limit(root, script, *options)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("add.sh", f"for s in {SITE} {VENV}; do if [ -d $s ]; then echo B = 1 >> $s/pkg/other.py; fi; done"),
        (
            "add.py",
            f"{HEAD}for s in '{SITE}', '{VENV}':\n    if os.path.isdir(s):\n"
            "        open(s + '/pkg/other.py', 'a').write('B = 1\\n')\n",
        ),
    ],
)
def test_a_script_that_patches_every_place_does_so_once(root, save, name, text):
    assert verdicts("apply", root, save(name, text)) == ["applies"]
    assert (root / "pkg/other.py").read_text() == "A = 1\nB = 1\n"


def test_folders_with_the_same_run_sh_are_different_patches(root, tmp_path):
    first = mod(tmp_path, MODS["patch"], {"fix.patch": RAISE}, "first")
    second = mod(tmp_path, MODS["patch"], {"fix.patch": diff("pkg/other.py", "A = 1\n", "A = 2\n")}, "second")
    assert verdicts("apply", root, first) + verdicts("apply", root, second) == ["applies", "applies"]
    assert verdicts("revert", root, first) == ["applied"]
    assert [(root / "pkg" / name).read_text() for name in ("core.py", "other.py")] == [CORE, "A = 2\n"]


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (f"patch -p1 -d {SITE} < misfit.patch || echo skipped", "does not fit pkg/other.py"),
        (f"(cd {SITE} && git apply $OLDPWD/misfit.patch) 2>/dev/null || true", "does not fit pkg/other.py"),
        (f"sed -i s/a/b/ {SITE}/pkg/moved.py", "sed: can't read pkg/moved.py"),
        ("python3 -c 'assert 0, \"no anchor\"' || true", "AssertionError: no anchor"),
        ("a-missing-tool", "command not found"),
        (f"[ ! -f {SITE}/kernels/x.py ] || echo >> {SITE}/kernels/x.py", "works on kernels"),
        (f"git -C {SITE} apply --check $PWD/misfit.patch || echo skipped", "does not fit pkg/other.py"),
        (
            "F=$(printf '/srv/%s' site-packages)/pkg/other.py; [ ! -f $F ] || echo >> $F",
            "looked for the package",
        ),
        ("cp misfit.patch /template.jinja || true", "tried to write /template.jinja"),
        ("cat .env || true", "tried to read"),
        (
            "curl -fsL https://me:pw@host.invalid/1.diff 2>/dev/null | cat",
            "`curl https://host.invalid/1.diff`",
        ),
        ("wget -q https://host.invalid/a || true", "sparkfleet patch add URL"),
        ("git clone https://host.invalid/a.git || true", "needs the network for `git clone"),
        ("uv pip install -q ray >/dev/null 2>&1 || true", "`uv pip install ray`"),
        ("python3 -u -m pip install ray || true", "the stack's requires"),
        ("sudo /usr/bin/apt-get install -y jq || true", "in its packages"),
        (f"echo 'DATA = \"{SITE}/pkg/data\"' >> {SITE}/pkg/other.py", "its root's path into pkg/other.py"),
        (f"echo \"DATA = '$HOME'\" >> {SITE}/pkg/other.py", "a temporary path into pkg/other.py"),
    ],
)
def test_a_script_that_exits_with_0_after_half_of_its_work_is_a_conflict(root, tmp_path, step, words):
    files = {"misfit.patch": MISFIT, ".env": "TOKEN=1"}
    assert words in conflict(root, mod(tmp_path, f"set +e\n{step}\n{SHELL['fixed']}", files))


def test_a_python_script_that_installs_is_a_conflict(root, save):
    body = "subprocess.run([sys.executable, '-m', 'pip', 'install', 'ray'])\ncore = 'pkg/core.py'"
    assert "`pip install ray`" in conflict(root, save("fix.py", HEAD + body + EDIT))


def test_a_python_script_for_two_packages_is_a_conflict(root, save):
    body = f"site = Path('{SITE}')\nprint((site / 'kernels').is_dir())\ncore = site / 'pkg/core.py'"
    assert "works on kernels" in conflict(root, save("fix.py", HEAD + body + EDIT))


def test_paths_in_what_a_script_writes_and_seeks_stay_as_it_has_them(root, save):
    make_tree(root, {"pkg/other.py": "A = '/tmp/old.sock'\n"})
    body = (
        f"cd {SITE}\nsed -i 's|/tmp/old.sock|/tmp/new.sock|' pkg/other.py\necho '# {SITE}' >> pkg/other.py\n"
    )
    assert verdicts("apply", root, save("fix.sh", body)) == ["applies"]
    assert (root / "pkg/other.py").read_text() == f"A = '/tmp/new.sock'\n# {SITE}\n"


def test_a_name_that_cannot_be_imported_here_is_no_reason_to_skip(root, save):
    script = save("fix.py", "from pkg import Device\ntry:\n    Device.count\nexcept Exception:\n    pass\n")
    assert "uses pkg.Device" in conflict(root, script)


def test_a_script_that_imports_its_edit_sees_what_it_broke(root, save):
    script = save("fix.py", "open('pkg/other.py', 'a').write('1 / 0')\nimport pkg.other\n")
    assert "ZeroDivisionError" in conflict(root, script)


def test_a_failure_is_not_covered_by_another_try_with_the_root(root, save):
    body = (
        f"if sys.argv[1:]:\n    Path(sys.argv[1], 'new.py').touch()\nelse:\n    open('{SITE}/pkg/gone.py')\n"
    )
    assert "FileNotFoundError" in conflict(root, save("fix.py", HEAD + body))


def test_a_python_script_keeps_the_digests_that_journals_hold(save):
    text = HEAD + "core = sys.argv[1] + '/pkg/core.py'" + EDIT
    script = load_file(save("fix.py", text), "fix.py", Options(subdir="pkg", env={"A": "1"}))
    version = hashlib.sha256(b"pkg\0" + text.encode()).hexdigest()
    assert script.version == version
    assert script.digest == hashlib.sha256(json.dumps([version, [["A", "1"]], {}]).encode()).hexdigest()


def test_a_stored_plan_follows_the_files_in_a_folder(root, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "cache"))
    for limit in ("LIMIT = 2", "LIMIT = 3"):
        files = {"fix.patch": RAISE.replace("LIMIT = 2", limit)}
        [(_, shown)] = plan_cache.plan(
            root, [load_file(mod(tmp_path, MODS["patch"], files), "mod")], "aarch64"
        )
        assert f"+{limit}" in shown


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU sed")
def test_scripts_find_the_real_vllm_by_importing_it(save):
    imports = "import vllm\nassert vllm.__version__ == '0.35.0'\nopen(vllm.__file__, 'a').write('A = 1\\n')\n"
    deep = "import vllm.model_executor.layers.rotary_embedding.mrope as m; print(m.__file__)"
    shell = f"set -e\nsed -i '$a B = 1' \"$(python3 -c '{deep}' | tail -1)\"\n"
    found = patches("check", releases.archive("vllm-0.35.0"), save("a.py", imports), save("b.sh", shell))
    files = [["vllm/__init__.py"], ["vllm/model_executor/layers/rotary_embedding/mrope.py"]]
    assert [entry["files"] for entry in found] == files, found
