"""`sparkfleet stack gather`, and what a controller with nothing else makes of its folder."""

import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from click.testing import CliRunner

from sparkfleet import sources
from sparkfleet.artifacts import hub_client
from sparkfleet.commands.stack import stack as stack_command
from sparkfleet.packages import archives, index, pythons
from sparkfleet.release.plan import Change
from sparkfleet.site.stack import load_stack
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node.artifacts import hub_process
from sparkfleet_runtime.node.artifacts.pool import Pool
from sparkfleet_runtime.node.builds import releases, store, supplies, tools
from sparkfleet_runtime.node.layout import Layout
from tests.sources.tiny import pin_of
from tests.sources.upstream import PYTHON, RELEASES, Upstream
from tests.spark.planning import Plan
from tests.sync.support import flip_last_byte

pytestmark = pytest.mark.slow


def one(folder, pattern):
    (found,) = folder.glob(f"*/*/{pattern}")
    return found


def test_gathering_goes_on_where_it_failed_mends_damage_and_shares_between_stacks(upstream, tmp_path):
    folder = tmp_path / "a disk"
    gather = ["stack", "gather", upstream.stack, folder]
    upstream.refused.add(upstream.wheels[1].name)
    assert "Cannot download helper==1.0" in upstream.sparkfleet(*gather, status=1)
    upstream.refused.clear()
    assert "8 files for tiny" in upstream.sparkfleet(*gather)
    wheels = [name for name in upstream.downloaded() if name.endswith(".whl")]
    assert upstream.wheels[1].name in wheels and upstream.wheels[0].name not in wheels
    assert sorted(path.name for path in folder.iterdir()) == ["python", "sources", "supplies.json", "wheels"]
    # The controller reads only that one, so the others take no room in its cache.
    assert [path.name for path in (upstream.folder / "cache/wheels").iterdir()] == ["engine-1.0"]

    flip_last_byte(one(folder, "extra-*"))
    flip_last_byte(one(folder, "fork.tar.gz"))
    assert upstream.sparkfleet(*gather).count("is damaged: replacing it") == 2
    assert upstream.downloaded() == [upstream.wheels[2].name]

    newer = upstream.wheel("engine", "2.0")
    upstream.sparkfleet(
        "stack", "gather", upstream.write_stack("next", [newer, *upstream.wheels[1:]]), folder
    )
    assert upstream.downloaded() == [newer.name]

    # On another controller it checks the folder and fills the cache, with no request.
    shutil.rmtree(upstream.folder / "fork")
    upstream.sparkfleet(*gather, cache="other")
    assert upstream.requests == []
    upstream.sparkfleet("stack", "check", upstream.stack, cache="other")
    assert upstream.requests == []


def test_a_python_with_another_hash_is_not_kept(upstream, tmp_path):
    gather = ["stack", "gather", upstream.write_stack("small", upstream.wheels[:1]), tmp_path / "disk"]
    flip_last_byte(upstream.files / PYTHON)
    said = upstream.sparkfleet(*gather, status=1)
    assert "is pinned" in said and "--no-python" in said
    assert not list(tmp_path.glob("disk/python/*"))
    assert "2 files for small" in upstream.sparkfleet(*gather, "--no-python")


def test_the_builds_of_python_are_those_of_the_pinned_uv(tmp_path, monkeypatch):
    """uv shows a build's hash only when an archive does not have it."""
    if sys.platform != "linux":
        pytest.skip("the pinned uv is for Linux")
    for name in ("UV_PYTHON_DOWNLOADS_JSON_URL", "UV_PYTHON_INSTALL_MIRROR"):
        monkeypatch.delenv(name, raising=False)
    uv = tmp_path / "uv"
    with zipfile.ZipFile(index.wheel(index.UV, index.Platform(platform.machine(), "3.12", "2.35"))) as wheel:
        uv.write_bytes(wheel.read(f"uv-{index.UV.version}.data/scripts/uv"))
    uv.chmod(0o755)
    for python in ("3.11", "3.12", "3.13", "3.14", "3.15"):
        for machine in ("aarch64", "x86_64"):
            build, url = pythons.locate(python, machine)
            other = tmp_path / unquote(url.removeprefix(f"{RELEASES}/"))
            other.parent.mkdir(exist_ok=True)
            tarfile.open(other, "w:gz").close()
            argv = [uv, "python", "install", "--offline", "--no-cache", "--no-config", "--no-bin"]
            argv += [f"--install-dir={tmp_path}/installed", f"--mirror={tmp_path.as_uri()}"]
            done = subprocess.run(
                [*argv, f"cpython-{python}-linux-{machine}-gnu"], capture_output=True, text=True
            )
            assert re.search(rf"Expected:\s+{build.sha256}", done.stderr), done.stderr


@pytest.fixture(scope="module")
def gathered(tmp_path_factory):
    """A stack and its folder, whose index, servers and repositories are gone."""
    upstream = Upstream(tmp_path_factory.mktemp("gathered") / "upstream")
    try:
        upstream.sparkfleet("stack", "gather", upstream.stack, upstream.folder / "disk")
    finally:
        upstream.close()
    shutil.rmtree(upstream.folder / "fork")
    return upstream


class Controller:
    """Has an empty cache and a copy of the folder. Its one node is a folder too, without Python 3.12."""

    def __init__(self, gathered, tmp_path):
        self.stack = gathered.stack
        self.folder = shutil.copytree(gathered.folder / "disk", tmp_path / "carried disk")
        self.layout = Layout(tmp_path / "node")

    def plan(self, **settings):
        def answer(node, function, *args):
            return function(self.layout, *args)

        settings = {"supplies": self.folder, "root": self.layout.root} | settings
        planned = Plan(answer, size=1, stack=load_stack(self.stack), **settings)
        planned.cluster.nodes[0].facts["login_user"] = self.stack.owner()
        return planned.of(sources.release)


@pytest.fixture
def controller(gathered, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(
        "sparkfleet.sources.role.Observed", lambda cluster: SimpleNamespace(state={"current": None})
    )
    monkeypatch.setattr(tools, "present_python", lambda layout, version: None)
    monkeypatch.setattr("sparkfleet.remote.upload.ssh_command", lambda node: [])
    return Controller(gathered, tmp_path)


def test_a_carried_folder_gives_the_sources_and_the_same_release(controller):
    planned = controller.plan()
    send, build = planned.items(Change)
    assert re.fullmatch(r"send 5 files \(.* MiB\), with Python 3.12.1, from .*carried disk", send.summary)
    sent = [*controller.folder.glob("wheels/*/*"), *controller.folder.glob("python/*/*")]
    assert send.disk_bytes == sum(file.stat().st_size for file in sent)
    assert send.cost.copy_bytes == send.disk_bytes
    online = controller.plan(supplies=None)
    assert online.changes()[0] == "download Python 3.12"
    assert online.changes()[-1] == build.summary
    assert "helper 1.0" in online.changes()[-2]
    fork = archives.fetch(planned.cluster.stack, "fork")
    assert (fork / "forked/inner/__init__.py").read_text() == "NAME = 'inner'\n"
    assert str((fork / "elsewhere").readlink()) == "/usr/include"


def test_an_upload_is_continued_or_made_again_and_pruned_with_its_release(controller):
    uv, engine = one(controller.folder, "uv-*"), one(controller.folder, "engine-*")
    whole = controller.plan().items(Change)[0].disk_bytes
    pool = Pool(controller.layout, supplies.POOL)
    pool.create()
    (pool.partial / uv.parent.name).write_bytes(uv.read_bytes()[: 1 << 20])
    (pool.partial / engine.parent.name).write_bytes(b"not its start")
    send = controller.plan().items(Change)[0]
    assert send.disk_bytes == whole - (1 << 20) - len(b"not its start")
    send.action()
    for file in (uv, engine):
        assert store.require(controller.layout, file.parent.name).read_bytes() == file.read_bytes()
    assert [summary.split()[0] for summary in controller.plan().changes()] == ["build"]

    release = controller.layout.release("0123456789ab")
    release.mkdir(parents=True)
    controller.layout.logs.mkdir()
    (controller.layout.logs / "build-releases-0123456789ab.log").touch()
    shutil.copy(controller.stack.with_suffix(".lock"), release / "requirements.lock")
    releases.prune(controller.layout, [release.name])
    assert len(store.keys(controller.layout)) == 3 and engine.parent.name in store.keys(controller.layout)
    releases.prune(controller.layout, [])
    assert store.keys(controller.layout) == [] and not pool.root.exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "is no folder on this machine. Attach its disk"),
        (lambda folder: (folder / "supplies.json").unlink(), "has no supplies.json"),
        (lambda folder: (folder / "supplies.json").write_text("{"), "has a damaged supplies.json"),
        (
            lambda folder: one(folder, "helper-*").unlink(),
            "lacks helper==1.0: it was gathered for other pins",
        ),
        (lambda folder: flip_last_byte(one(folder, "helper-*")), "has a damaged helper-1.0-py3-none-any.whl"),
        (lambda folder: flip_last_byte(one(folder, "fork.*")), "has a damaged fork.tar.gz"),
        (lambda folder: one(folder, "tarred-*").unlink(), "lacks the source tarred"),
        (lambda folder: one(folder, "cpython-*").unlink(), "lacks Python 3.12, and so does the node"),
    ],
)
def test_a_folder_that_cannot_supply_the_build_is_a_problem_with_its_command(controller, spoil, message):
    spoil(controller.folder)
    problems = controller.plan().problems
    assert message in problems
    assert f"`sparkfleet stack gather {controller.stack} '{controller.folder}'`" in problems


def test_a_folder_of_a_later_format_is_neither_read_nor_replaced(controller, gathered):
    (controller.folder / "supplies.json").write_text(json.dumps({"format": 2}))
    said = gathered.sparkfleet("stack", "gather", controller.stack, controller.folder, status=1)
    assert "has format 2" in said
    assert json.loads((controller.folder / "supplies.json").read_text()) == {"format": 2}


def test_someone_elses_file_of_the_manifests_name_is_left_alone(gathered, tmp_path):
    (tmp_path / "supplies.json").write_text('["paper"]')
    assert "is not sparkfleet's" in gathered.sparkfleet("stack", "gather", gathered.stack, tmp_path, status=2)
    assert (tmp_path / "supplies.json").read_text() == '["paper"]'


def test_with_supplies_a_missing_wheel_is_never_downloaded(controller):
    one(controller.folder, "engine-*").unlink()
    origin = index.Origin(supplies=str(controller.folder))
    with pytest.raises(InputError, match=r"lacks engine==1\.0"):
        archives.fetch(load_stack(controller.stack), "engine", origin)


def test_the_hubs_client_comes_from_the_folder_once_it_is_gathered(controller, gathered, monkeypatch):
    client = gathered.wheel("client")
    monkeypatch.setattr(hub_client, "pins", lambda: [pin_of(client)])
    stack, sent = load_stack(controller.stack), {}

    def answer(node, function, *args):
        if function is hub_process.load:
            sent.update(args[1])

    (node,) = Plan(answer, size=1, supplies=controller.folder).cluster.nodes
    with pytest.raises(InputError, match=r"lacks client==1\.0\. Run `.* --hub-client`"):
        hub_client.provide(node, stack)
    index.adopt(pin_of(client), client)
    arguments = ["gather", str(controller.stack), str(controller.folder), "--hub-client"]
    assert CliRunner().invoke(stack_command, arguments).exit_code == 0
    shutil.rmtree(index.cache_folder(pin_of(client)))
    hub_client.provide(node, stack)
    assert sent == {client.name: client.read_bytes()}
