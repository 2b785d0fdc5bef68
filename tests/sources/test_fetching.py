"""Sources, locks and wheelhouses, with real git, pip and uv against folders of the test's own."""

import io
import os
import shutil
import tarfile

import pytest
from click.testing import CliRunner

from sparkfleet.release import archives, index, locking, wheelhouse
from sparkfleet.site.lock import parse_lock
from sparkfleet.site.stack import load_stack
from sparkfleet.sources.cli import stack as stack_command
from sparkfleet_runtime.errors import SparkfleetError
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
    assert list(tree.parent.iterdir()) == [tree]


def tar_source(tmp_path, member, sha256=None):
    with tarfile.open(tmp_path / "fork.tar.gz", "w:gz") as tar:
        info = tarfile.TarInfo(member)
        info.size = 2
        tar.addfile(info, io.BytesIO(b"a\n"))
    digest = sha256 or index.sha256(tmp_path / "fork.tar.gz")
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
