"""Sources, locks and wheelhouses, with real git, pip and uv against folders of the test's own."""

import io
import os
import shutil
import tarfile
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from sparkfleet.commands.stack import stack as stack_command
from sparkfleet.packages import archives, hashes, index, locking, wheelhouse
from sparkfleet.site.lock import format_lock, parse_lock
from sparkfleet.site.stack import load_stack
from sparkfleet_runtime.errors import SparkfleetError
from tests.forked_pip import fork_pip
from tests.patches.support import make_tree, snapshot, sparkfleet
from tests.sources.repositories import PROJECT, commit, git
from tests.sources.tiny import pin_of, write_wheel


@pytest.fixture(autouse=True)
def offered(tmp_path, monkeypatch):
    """The only place where pip and uv find packages."""
    for name in ("offered", "index"):
        (tmp_path / name).mkdir()
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "index").as_uri())
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "offered"))
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    fork_pip(monkeypatch)
    return tmp_path / "offered"


@pytest.fixture
def stack_of(tmp_path):
    def stack_of(text):
        (tmp_path / "lab.toml").write_text(f'format = 1\nmachine = "aarch64"\npython = "3.12"\n{text}')
        return load_stack(tmp_path / "lab.toml")

    return stack_of


def versions(lock):
    return {name: pin.version for name, pin in parse_lock(lock).items()}


def test_a_commit_stands_when_its_tag_moves_and_needs_no_repository_once_cached(tmp_path, stack_of):
    repository = tmp_path / "my fork"
    first = commit(repository, {"a.py": "first\n"})
    git(repository, "tag", "v1")
    commit(repository, {"a.py": "second\n"})
    git(repository, "tag", "--force", "v1")
    stack = stack_of(f'[sources.fork]\ngit = "my fork"\ncommit = "{first}"')
    tree = archives.fetch(stack, "fork")
    assert [(path.name, path.read_text()) for path in tree.iterdir()] == [("a.py", "first\n")]
    with pytest.raises(SparkfleetError, match="Cannot get commit 1111"):
        archives.fetch(stack.with_source("fork", "1" * 40), "fork")
    shutil.rmtree(repository)
    assert archives.fetch(stack, "fork") == tree
    assert len(list((tmp_path / "cache/sources").iterdir())) == 1


@pytest.mark.parametrize(("theirs", "default"), [("sha1", "sha256"), ("sha256", "sha1")])
def test_a_commit_is_fetched_whichever_hash_git_prefers(tmp_path, stack_of, monkeypatch, theirs, default):
    monkeypatch.setenv("GIT_DEFAULT_HASH", theirs)
    pin = commit(tmp_path / "fork", {"a.py": "a\n"})
    monkeypatch.setenv("GIT_DEFAULT_HASH", default)
    tree = archives.fetch(stack_of(f'[sources.fork]\ngit = "fork"\ncommit = "{pin}"'), "fork")
    assert (tree / "a.py").read_text() == "a\n"


def test_a_fetch_in_a_git_hook_leaves_the_labs_repository_alone(tmp_path, stack_of, monkeypatch):
    pin = commit(tmp_path / "fork", {"a.py": "a\n"})
    commit(tmp_path / "lab", {"notes": "ours\n"})
    before = snapshot(tmp_path / "lab")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "lab/.git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / "lab/.git/index"))
    make_tree(tmp_path, {"config/git/attributes": "* text eol=crlf\n"})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    tree = archives.fetch(stack_of(f'[sources.fork]\ngit = "fork"\ncommit = "{pin}"'), "fork")
    assert (tree / "a.py").read_bytes() == b"a\n"
    assert snapshot(tmp_path / "lab") == before


@pytest.mark.parametrize(
    "change",
    [
        lambda tree: (tree / "a.py").write_text("b\n"),
        lambda tree: (tree / "a.py").unlink(),
        lambda tree: (tree / "a.py").chmod(0o755),
        lambda tree: (tree / "more.py").touch(),
        lambda tree: (tree.parent / "sha256").write_text(""),
    ],
)
def test_a_cached_tree_that_has_changed_is_fetched_again_or_refused(tmp_path, stack_of, change):
    stack = stack_of(f'[sources.fork]\ngit = "fork"\ncommit = "{commit(tmp_path / "fork", {"a.py": "a"})}"')
    tree = archives.fetch(stack, "fork")
    original = snapshot(tree)
    change(tree)
    assert snapshot(archives.fetch(stack, "fork")) == original
    change(tree)
    shutil.rmtree(tmp_path / "fork")
    with pytest.raises(SparkfleetError, match="has changed, and cannot be used"):
        archives.fetch(stack, "fork")


def test_a_checkout_of_the_operators_own_in_the_cache_is_neither_used_nor_removed(tmp_path, stack_of):
    pin = commit(tmp_path / "fork", {"a.py": "pinned"})
    own = make_tree(tmp_path / "cache/sources" / pin, {"a.py": "edited"})
    tree = archives.fetch(stack_of(f'[sources.fork]\ngit = "fork"\ncommit = "{pin}"'), "fork")
    assert [(folder / "a.py").read_text() for folder in (tree, own)] == ["pinned", "edited"]


def test_a_file_is_read_again_only_when_touched_even_if_size_and_date_stay(tmp_path, monkeypatch):
    file = make_tree(tmp_path, {"a.whl": "one"}) / "a.whl"
    monkeypatch.setattr(hashes, "_SETTLED_NS", 50_000_000)
    time.sleep(0.1)
    first, dated = hashes.file_hash(file), file.stat()
    with monkeypatch.context() as unreadable:
        unreadable.delattr(hashes, "sha256")
        assert hashes.file_hash(file) == first
    file.write_text("two")
    os.utime(file, ns=(dated.st_atime_ns, dated.st_mtime_ns))
    assert hashes.file_hash(file) == hashes.sha256(file) != first


@pytest.mark.slow
@pytest.mark.parametrize("pinned", ['version = "1"', 'archive = "offered/{name}"\nsha256 = "{digest}"'])
def test_a_cached_wheel_that_has_changed_is_fetched_again(offered, stack_of, pinned):
    engine = write_wheel(offered, "engine", "1.0", {"engine.py": "good"})
    stack = stack_of("[sources.engine]\n" + pinned.format(name=engine.name, digest=hashes.sha256(engine)))
    stack.lock_path.write_text(format_lock([pin_of(engine)]))
    cached = archives.fetch(stack, "engine")
    write_wheel(cached.parent, "engine", "1.0", {"engine.py": "edit"})
    assert archives.fetch(stack, "engine").read_bytes() == engine.read_bytes()


def tar_source(tmp_path, member, sha256=None):
    with tarfile.open(tmp_path / "fork.tar.gz", "w:gz") as tar:
        info = tarfile.TarInfo(member)
        info.size = 2
        tar.addfile(info, io.BytesIO(b"a\n"))
    digest = sha256 or hashes.sha256(tmp_path / "fork.tar.gz")
    return f'[sources.fork]\narchive = "fork.tar.gz"\nsha256 = "{digest}"'


def test_an_archive_is_unpacked_without_its_top_folder(tmp_path, stack_of):
    tree = archives.fetch(stack_of(tar_source(tmp_path, "fork-1.0/fork/a.py")), "fork")
    assert (tree / "fork/a.py").read_text() == "a\n"


@pytest.mark.parametrize(
    ("member", "sha256", "message"),
    [("a.py", "0" * 64, "but 0000"), ("../a.py", None, "Cannot unpack")],
)
def test_a_wrong_archive_leaves_nothing_in_the_cache(tmp_path, stack_of, member, sha256, message):
    with pytest.raises(SparkfleetError, match=message):
        archives.fetch(stack_of(tar_source(tmp_path, member, sha256)), "fork")
    assert not list((tmp_path / "cache/sources").iterdir())


def test_the_wheel_for_the_nodes_is_chosen_and_not_this_machines(stack_of, tmp_path):
    names = [
        "a-1.0-py3-none-any.whl",
        "a-1.0-cp312-cp312-manylinux_2_28_x86_64.whl",
        "a-1.0-cp311-cp311-manylinux_2_28_aarch64.whl",
        "a-1.0-cp312-cp312-manylinux_2_41_aarch64.whl",
        "a-1.1-cp312-cp312-manylinux_2_39_aarch64.whl",
        "a-1.0-cp38-abi3-manylinux2014_aarch64.whl",
    ]
    best = index.Platform.of(stack_of("")).best(index.Pin("a", "1.0"), [tmp_path / name for name in names])
    assert best.name == names[-1]


@pytest.mark.slow
def test_resolving_follows_the_nodes_platform_and_keeps_pins(offered, stack_of):
    needs = ["kept", "arm; platform_machine == 'aarch64'", "intel; platform_machine == 'x86_64'", "unwanted"]
    engines = [write_wheel(offered, "engine", version, {}, requires=needs) for version in ("1.0", "2.0")]
    for name in ("kept", "arm", "intel"):
        write_wheel(offered, name, "1.0", {})
    stack = stack_of('exclude = ["unwanted"]\n[sources.engine]\nversion = "1.0"')
    stack.lock_path.write_text(locking.resolve(stack))
    write_wheel(offered, "kept", "1.1", {})

    bumped = locking.resolve(stack.with_source("engine", "2.0"))
    assert versions(bumped) == {"arm": "1.0", "engine": "2.0", "kept": "1.0"}
    assert parse_lock(bumped)["engine"] == pin_of(engines[1])
    assert str(offered) not in bumped
    upgraded = CliRunner().invoke(stack_command, ["lock", str(stack.path), "--upgrade"])
    assert "kept 1.0 -> 1.1" in upgraded.output
    with pytest.raises(SparkfleetError, match=r"cannot be met on aarch64 and Python 3\.12"):
        locking.resolve(stack.with_source("engine", "3.0"))


@pytest.mark.slow
def test_a_fork_locks_what_it_needs_to_build_and_run_but_not_itself(tmp_path, offered, stack_of):
    for name, version in [("setuptools", "80.10.2"), ("own", "1.0"), ("upstreams", "1.0")]:
        write_wheel(offered, name, version, {})
    write_wheel(offered, "fork", "0.9", {}, requires=["upstreams"])
    files = PROJECT | {"pyproject.toml": PROJECT["pyproject.toml"] + 'dependencies = ["own"]'}
    table = f'[sources.fork]\ngit = "fork"\ncommit = "{commit(tmp_path / "fork", files)}"\n'
    assert set(versions(locking.resolve(stack_of(table)))) == {"own", "setuptools"}
    assert set(versions(locking.resolve(stack_of(table + 'based_on = "0.9"')))) == {"upstreams", "setuptools"}


BACKEND = """
import pathlib

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    pathlib.Path("litter").touch()
    info = pathlib.Path(folder, "fork-1.0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\\nName: fork\\nVersion: 1.0\\nRequires-Dist: own")
    return info.name
"""


@pytest.mark.slow
def test_a_fork_tells_its_dependencies_in_a_copy_of_the_cached_tree(tmp_path, offered, stack_of):
    write_wheel(offered, "own", "1.0", {})
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    pin = commit(tmp_path / "fork", {"pyproject.toml": project, "backend.py": BACKEND})
    stack = stack_of(f'[sources.fork]\ngit = "fork"\ncommit = "{pin}"')
    tree = archives.fetch(stack, "fork")
    shutil.rmtree(tmp_path / "fork")
    assert versions(locking.resolve(stack)) == {"own": "1.0"}
    assert not (tree / "litter").exists()


TOKEN = "Zq8xT3kPw9Lm2Vb7"


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The URL of the folder `served/TOKEN`, on a port of this test's own."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    (tmp_path / "served" / TOKEN).mkdir(parents=True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/{TOKEN}"
        server.shutdown()


@pytest.mark.parametrize(
    "source",
    [
        'archive = "{url}/lost.tar.gz?signature=hunter2"\nsha256 = "{digest}"',
        'archive = "{url}/page.tar.gz?signature=hunter2"\nsha256 = "{digest}"',
        'archive = "{url}/?signature=hunter2"\nsha256 = "{digest}"',
        'git = "{url}/lost.git"\ncommit = "{digest:.40}"',
    ],
)
def test_a_token_in_a_sources_url_is_not_repeated(tmp_path, stack_of, served, source):
    page = make_tree(tmp_path / "served" / TOKEN, {"page.tar.gz": "Sign in"}) / "page.tar.gz"
    stack = stack_of("[sources.a]\n" + source.format(url=served, digest=hashes.sha256(page)))
    with pytest.raises(SparkfleetError, match=r"127\.0\.0\.1") as caught:
        archives.fetch(stack, "a")
    assert TOKEN not in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.slow
def test_an_indexs_token_reaches_no_error_and_no_file_that_others_read(
    tmp_path, stack_of, served, monkeypatch
):
    engine = write_wheel(tmp_path / "served" / TOKEN / "engine", "engine", "1.0", {})
    monkeypatch.setenv("PIP_INDEX_URL", served.replace("//", "//me:hunter2@"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.delenv("UV_NO_CACHE")
    stack = stack_of('[sources.engine]\nversion = "1.0"')
    assert sparkfleet("stack", "lock", stack.path).exit_code == 0
    for file in tmp_path.rglob("*"):
        folders = file.relative_to(tmp_path).parents[:-1]
        if file.is_file() and all((tmp_path / folder).stat().st_mode & 0o011 for folder in folders):
            assert TOKEN.encode() not in file.read_bytes(), file

    make_tree(engine.parent, {"index.html": f'<a href="{engine.name}">{engine.name}</a>'})
    engine.unlink()
    for attempt in (partial(archives.fetch, stack, "engine"), partial(locking.resolve, stack, upgrade=True)):
        shutil.rmtree(tmp_path / "cache")
        with pytest.raises(SparkfleetError, match="404") as caught:
            attempt()
        assert TOKEN not in str(caught.value)
        assert "hunter2" not in str(caught.value)


@pytest.fixture
def carried(tmp_path, stack_of, monkeypatch):
    """A stack, and a wheelhouse that was filled on another machine."""
    engine = write_wheel(tmp_path / "house", "engine", "1.0", {"engine.py": "good"})
    monkeypatch.setattr(wheelhouse, "UV", pin_of(write_wheel(tmp_path / "house", "uv", "1.0", {})))
    stack = stack_of('[sources.engine]\nversion = "1.0"')
    stack.lock_path.write_text(format_lock([pin_of(engine)]))
    return stack, engine


def test_a_full_wheelhouse_needs_no_index_and_fills_the_cache(carried):
    stack, engine = carried
    result = sparkfleet("stack", "wheelhouse", stack.path, engine.parent)
    assert result.exit_code == 0, result.output
    assert archives.fetch(stack, "engine").read_bytes() == engine.read_bytes()


def test_a_wheelhouse_keeps_a_wheel_that_we_did_not_put_there(carried):
    stack, engine = carried
    wheelhouse.fill(stack, engine.parent)
    write_wheel(engine.parent, "engine", "1.0", {"engine.py": "the operator's own build"})
    before = snapshot(engine.parent)
    result = sparkfleet("stack", "wheelhouse", stack.path, engine.parent)
    assert result.exit_code == 1
    assert f"holds {engine.name}, with another hash" in result.stderr
    assert snapshot(engine.parent) == before


@pytest.mark.slow
def test_a_wheelhouse_is_filled_once_checked_and_mended(tmp_path, offered, stack_of, monkeypatch):
    engine = write_wheel(offered, "engine", "1.0", {"engine.py": "good"})
    original = engine.read_bytes()
    monkeypatch.setattr(wheelhouse, "UV", pin_of(write_wheel(offered, "uv", "1.0", {})))
    stack = stack_of('[sources.engine]\nversion = "1.0"')
    stack.lock_path.write_text(locking.resolve(stack))
    files = wheelhouse.fill(stack, tmp_path / "house")
    assert [file.name for file in files] == [engine.name, "uv-1.0-py3-none-any.whl"]

    offered.rename(tmp_path / "away")
    assert wheelhouse.fill(stack, tmp_path / "house") == files
    assert archives.fetch(stack, "engine").read_bytes() == original

    (tmp_path / "away").rename(offered)
    files[0].write_bytes(b"cut short")
    write_wheel(offered, "engine", "1.0", {"engine.py": "replaced on the index"})
    with pytest.raises(SparkfleetError, match="DO NOT MATCH THE HASHES"):
        wheelhouse.fill(stack, tmp_path / "house", verify=True)
    engine.write_bytes(original)
    wheelhouse.fill(stack, tmp_path / "house", verify=True)
    assert files[0].read_bytes() == original
