"""Has the last release write tests/data/last_release again. It needs git's history and the sandbox.

    pytest tests/last_release/write_fixtures.py

pytest collects this file only when it is named. Trees are kept as archives, because git would drop their
modes, their times and the journal, which has a .gitignore of its own.
"""

import base64
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from sparkfleet.packages.cache import cache_dir
from tests.last_release import old_code, patched_tree
from tests.last_release.stored import API_KEY, HUB_MODEL, STORED
from tests.sandbox.lab import PROJECT
from tests.sources.tiny import diff_patch, write_stack, write_wheel

# The journal names each patch by its absolute path, so they lie where the path says nothing of the machine.
NEUTRAL = Path("/tmp/sparkfleet-last-release")

LOAD_LOCKS = """
from sparkfleet.site.lock import load_lock
from sparkfleet.site.stack import load_stack
for name in ("fusions", "gb10", "sandbox"):
    assert load_lock(load_stack(f"inventories/stacks/{name}.toml"))
"""

# A deploy from the Hub and a fork's build leave these two. The installed agent writes them without either.
WRITE_THE_REST = f"""
import sys
from pathlib import Path
sys.path.insert(0, "/opt/sparkfleet/agent.pyz")
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.builds import store
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.transfer import manifest, origins

layout = Layout(Path("/opt/sparkfleet"))
record = manifest.read_record(layout.artifact(state.read(layout)["current"]["artifact"]))
origins.remember(layout, {HUB_MODEL!r}, origins.examine(layout, record["files"]))
Path(store.expect(layout, "fork"), "fork.whl").write_text("compiled")
store.accept(layout, "fork")
"""

# Weights, logs, caches and most of each environment are bulk that no record describes the format of.
PACK_THE_NODE = r"""
cd /
{
    find etc -name '*sparkfleet*' -type f
    echo run/sparkfleet/watch.json
    root=opt/sparkfleet
    find $root/state.json $root/secrets $root/builds/store ! -type d
    find $root/artifacts -type f \( -name '.sparkfleet-*' -o -path '*/.origins/*' -o -name 'config.json' \)
    find $root/releases $root/fusions -maxdepth 2 ! -type d
    find $root/releases $root/fusions -path '*/venv/bin/*' \( -name python -o -name vllm \)
    find $root/releases -path '*/site-packages/vllm*' -type f ! -name '*.pyc'
} | sort | tar --create --gzip --format=posix --hard-dereference --files-from=- | base64
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    STORED.mkdir(exist_ok=True)
    return old_code.unpack(tmp_path_factory.mktemp("last-release"))


def old_python(project, *arguments, cwd):
    env = os.environ | old_code.variables(project) | {"PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, check=True)


def require_anonymous(archive, *folders):
    private = [os.fsencode(folder) for folder in (PROJECT, Path.home() / ".cache", sys.prefix, *folders)]
    with tarfile.open(archive) as tar:
        for member in tar:
            content = tar.extractfile(member).read() if member.isfile() else os.fsencode(member.linkname)
            assert not [folder for folder in private if folder in content], member.name


def test_lab(project):
    lab = STORED / "lab"
    shutil.rmtree(lab, ignore_errors=True)
    old_python(project, "-m", "sparkfleet", "init", lab, cwd=project)
    # Nine tenths of a lock are the hashes of other platforms' wheels. Each pin keeps its first.
    for lock in lab.glob("inventories/stacks/*.lock"):
        lock.write_text(re.sub(r"(--hash=\S+)( \\\n +--hash=\S+)+", r"\1", lock.read_text()))
    old_python(project, "-c", LOAD_LOCKS, cwd=lab)
    assert (lab / "deploys/serve.py").read_bytes() == (project / "deploys/serve.py").read_bytes()


def test_patched_tree(project):
    NEUTRAL.mkdir()
    try:
        patched_tree.write_unpatched(NEUTRAL)
        old_python(project, "-m", "sparkfleet", "patch", "apply", "tree", *patched_tree.PATCHES, cwd=NEUTRAL)
        names = sorted(os.listdir(NEUTRAL))
        subprocess.run(["tar", "-czf", STORED / "patched.tar.gz", *names], cwd=NEUTRAL, check=True)
    finally:
        shutil.rmtree(NEUTRAL)
    require_anonymous(STORED / "patched.tar.gz", project)


def test_node(project, new_lab, tmp_path):
    """Two deploys, so that the state has a previous launch and the current release has a patch."""
    fleet = old_code.bare_fleet(project, new_lab, tmp_path)
    side_model = write_wheel(tmp_path, "side", "1.0", {"side/__init__.py": ""})
    fusions_stack = write_stack(tmp_path, [side_model], fleet.lab.wheelhouse, name="side")
    fleet.use(api_key=API_KEY, fusions=True, fusions_stack=str(fusions_stack))
    old_code.serve(fleet)

    (tmp_path / "2.0").mkdir()
    patch = diff_patch(tmp_path / "2.0", "vllm", {"vllm/tuning.py": ("BLOCK = 64\n", "BLOCK = 128\n")})
    fleet.use(stack=old_code.stack(fleet, tmp_path, "2.0", patch))
    old_code.serve(fleet)

    fleet.lab.on("spark-1", "python3", "-I", "-B", "-c", WRITE_THE_REST)
    (STORED / "node.tar.gz").write_bytes(base64.b64decode(fleet.lab.on("spark-1", PACK_THE_NODE).stdout))
    require_anonymous(STORED / "node.tar.gz", project, tmp_path)

    note = hashlib.sha256(os.fsencode(tmp_path / "model")).hexdigest()[:16]
    shutil.copyfile(cache_dir("artifacts") / f"{note}.json", STORED / "model-note.json")
