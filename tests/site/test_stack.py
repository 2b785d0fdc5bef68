from pathlib import Path

import pytest

from sparkfleet.site.lock import format_lock, load_lock, parse_lock
from sparkfleet.site.stack import load_stack
from sparkfleet_runtime.errors import InputError

STACKS = Path(__file__).parents[2] / "inventories/stacks"
HEAD = 'format = 1\nmachine = "aarch64"\npython = "3.12"\n'
VLLM = '[sources.vllm]\nversion = "0.35.0"\n'
COMMIT, HASH = "c" * 40, "a" * 64


@pytest.fixture
def write(tmp_path):
    def write(text, lock=None):
        (tmp_path / "lab.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        if lock is not None:
            (tmp_path / "lab.lock").write_bytes(lock.encode())
        return tmp_path / "lab.toml"

    return write


@pytest.mark.parametrize("path", sorted(STACKS.glob("*.toml")), ids=lambda path: path.stem)
def test_shipped_stacks_suit_their_locks_which_name_no_url(path):
    stack = load_stack(path)
    assert load_lock(stack)
    assert "://" not in stack.lock_path.read_text()


def test_gb10_is_locked_to_the_published_wheels():
    pins = load_lock(load_stack(STACKS / "gb10.toml"))
    assert "c83a6cbd23f42e80015d7952c68addc8c4d5605fe13f8374c48d927024ddfe4c" in pins["vllm"].hashes
    assert "550c0d04c755f249840e5c1edc26b0e80c7342c33b5d99ad17479abb407e8ded" in pins["exllamav3"].hashes


def test_a_stack_and_lock_saved_on_windows_read_the_same(write):
    lock = f"# note\nvllm==0.35.0 \\\n    --hash=sha256:{HASH}\n    # via nothing\n"
    clean = load_stack(write(HEAD + VLLM, lock))
    pins = load_lock(clean)
    saved = (
        "\ufeff" + text.replace("\n", "\r\n\r\n").replace("\\\r\n", "\\") for text in (HEAD + VLLM, lock)
    )
    other = load_stack(write(*(text.replace("aarch64", "ARM64") for text in saved)))
    assert (other, load_lock(other)) == (clean, pins)
    assert parse_lock(format_lock(pins.values())) == pins


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "pakages = []", "pakages: unknown key. Did you mean packages?"),
        (HEAD + '[sources.vllm]\nverison = "1"', "sources.vllm.verison: unknown key. Did you mean version?"),
        (HEAD + VLLM + "requires = []", "belongs at the top of the file"),
        (HEAD.replace('"3.12"', "3.12"), "python: expected text in quotes, found 3.12"),
        (HEAD.replace("format = 1\n", ""), "format: missing"),
        (HEAD.replace("= 1", "= 2"), "format 2 is newer"),
        (HEAD.replace("aarch64", "arm"), "expected 'aarch64' or 'x86_64', found 'arm'"),
        (HEAD + 'packages = "git"', "packages: expected a list"),
        (HEAD + 'packages = ["--purge"]', "is not the name of an apt package"),
        (HEAD + 'requires = ["a @ https://example.org/a.whl"]', "give it a [sources.a] table"),
        (HEAD + '[sources.vllm]\nversion = ">=1"', "is not one exact version"),
        (HEAD + '[sources.vllm]\ngit = "x"\ncommit = "v1.0"', "a tag or a branch can move"),
        (HEAD + '[sources.vllm]\narchive = "x.tar.gz"', "it has archive"),
        (HEAD + VLLM + f'git = "x"\ncommit = "{COMMIT}"', "it has version and git and commit"),
        (HEAD + VLLM + VLLM.replace("vllm", "VLLM"), "vllm is there twice"),
        (HEAD + 'exclude = ["vllm"]\n' + VLLM, "vllm is also a source"),
        (HEAD + VLLM + '[[patches]]\npath = "a.diff"\nsource = "vlm"', "Did you mean vllm?"),
        (HEAD + VLLM + '[[patches]]\npath = "a.diff"', "patches[1]: needs the source"),
        (HEAD + '[[patches]]\nname = "a"\nroot = "../x"', "is not a folder inside the source"),
        (HEAD + '[[patches]]\nname = "a"\nexpect = "conflict"', "patches[1].expect: expected 'applies'"),
        (HEAD + '[patches]\nname = "a"', "with two brackets"),
        (HEAD + "[engine]\nenv = { A = 1 }", "engine.env.A: expected text in quotes"),
        (HEAD + "[engine", "not valid TOML"),
        (HEAD.encode("utf-16"), "Save it as UTF-8"),
        pytest.param(HEAD + "a = " + "[" * 100_000, "nested far deeper", id="deep"),
        pytest.param("#" * 2_000_000, "over 1 MiB", id="large"),
    ],
)
def test_a_mistake_is_named(write, text, message):
    with pytest.raises(InputError) as caught:
        load_stack(write(text))
    assert message in str(caught.value)
    assert "lab.toml" in str(caught.value)


def test_credentials_in_a_source_are_refused_and_not_repeated(write):
    with pytest.raises(InputError, match="holds credentials") as caught:
        load_stack(write(HEAD + f'[sources.a]\ngit = "https://hunter2@example.org/a"\ncommit = "{COMMIT}"'))
    assert "hunter2" not in str(caught.value)


def test_a_mistyped_name_gets_the_stack_beside_it(write):
    with pytest.raises(InputError, match=r"Did you mean lab\.toml"):
        load_stack(write(HEAD).with_name("lbb.toml"))


@pytest.mark.parametrize(
    ("lock", "message"),
    [
        (None, "has no lock"),
        ("", "wants vllm==0.35.0, which the lock lacks"),
        (f"vllm==0.34.0 --hash=sha256:{HASH}", "the lock has 0.34.0"),
        ("vllm==0.35.0", "is not NAME==VERSION with its hashes"),
        ("--index-url=https://me:hunter2@example.org", "is not NAME==VERSION"),
        (f"vllm==0.35.0 --hash=sha256:{HASH}\n" * 2, "there twice"),
    ],
)
def test_a_lock_that_does_not_suit_is_refused(write, lock, message):
    with pytest.raises(InputError, match="sparkfleet stack lock") as caught:
        load_lock(load_stack(write(HEAD + VLLM, lock)))
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_with_source_moves_a_version_or_a_commit(write):
    stack = load_stack(write(HEAD + VLLM + f'[sources.fork]\ngit = "x"\ncommit = "{COMMIT}"'))
    moved = stack.with_source("VLLM", "0.34.0").with_source("fork", "D" * 40)
    assert [source.pin for source in moved.sources.values()] == ["0.34.0", "d" * 40]
    assert stack.sources["vllm"].version == "0.35.0"
    with pytest.raises(InputError, match="40 hex digits"):
        stack.with_source("fork", "main")
