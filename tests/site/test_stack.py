from pathlib import Path

import pytest

from sparkfleet.site.lock import Pin, format_lock, load_lock, lock_header, parse_lock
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
    assert stack.lock_path.read_text().startswith(lock_header(stack))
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
        pytest.param(HEAD + "a = " + "1" * 5000, "not valid TOML", id="long"),
        pytest.param("#" * 2_000_000, "over 1 MiB", id="large"),
    ],
)
def test_a_mistake_is_named(write, text, message):
    with pytest.raises(InputError) as caught:
        load_stack(write(text))
    assert message in str(caught.value)
    assert "lab.toml" in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        *(
            f'[sources.a]\ngit = "{url}"\ncommit = "{COMMIT}"'
            for url in (
                "https://hunter2@example.org/a",
                "git+https://hunter2@example.org/a",
                "https://me:hunter2/more@example.org/a",
                "https://me:hunter2[@example.org/a",
                "https://me:hunter2@example.org/a\\n",
                "https://example.org/a?private_token=hunter2",
            )
        ),
        '[sources.a]\nversion = "https://me:hunter2@example.org/a.whl"',
        '[sources]\na = "https://me:hunter2' + "0" * 200 + '@example.org/a.whl"',
        'requires = ["--extra-index-url https://me:hunter2@example.org/simple"]',
        '[engine]\nargs = "--api-key hunter2"',
        '[engine]\nenv = ["HF_TOKEN=hunter2"]',
        '[[engine]]\nenv = { HF_TOKEN = "hunter2" }',
    ],
)
def test_credentials_in_the_wrong_place_are_refused_and_not_repeated(write, text):
    with pytest.raises(InputError, match=r"lab\.toml: (sources|requires|engine)") as caught:
        load_stack(write(HEAD + text))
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
        ("<<<<<<< HEAD", "starts with '<'"),
        ("--index-url=https://me:hunter2@example.org", "is not NAME==VERSION"),
        (f"vllm==0.35.0 --hash=sha256:{HASH}\n" * 2, "there twice"),
    ],
)
def test_a_lock_that_does_not_suit_is_refused(write, lock, message):
    with pytest.raises(InputError, match="sparkfleet stack lock") as caught:
        load_lock(load_stack(write(HEAD + VLLM, lock)))
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("aarch64", "x86_64", "the lock is for aarch64 and Python 3.12, the stack for x86_64"),
        ('"3.12"', '"3.13"', "the stack for aarch64 and Python 3.13"),
        ('["Big_One"]', "[]", "made with big-one in exclude"),
        ('["a<3"]', "[]", "made with a<3 in overrides"),
        ('["a<3"]', '["a<3", "c>=2"]', "overrides has c>=2, the lock has 1.0"),
        ('["a==1.0"]', '["a==2.0"]', "wants a==2.0, the lock has 1.0"),
        ('["a==1.0"]', "[\"b; platform_machine == 'aarch64'\"]", "which the lock lacks"),
        ('"0.34.0"', '"0.35.0"', "made with 0.34.0 in sources.vllm.based_on"),
        ('["a==1.0"]', "[\"b; platform_machine == 'x86_64'\"]", None),
        ("Big_One", "big-one", None),
    ],
)
def test_a_lock_is_stale_after_an_edit_that_would_change_it(write, old, new, message):
    text = HEAD + 'requires = ["a==1.0"]\noverrides = ["a<3"]\nexclude = ["Big_One"]\n'
    text += f'[sources.vllm]\ngit = "x"\ncommit = "{COMMIT}"\nbased_on = "0.34.0"\n'
    lock = lock_header(load_stack(write(text))) + format_lock(Pin(name, "1.0", (HASH,)) for name in "ac")
    edited = load_stack(write(text.replace(old, new), lock.replace("\n", "\r\n")))
    if message is None:
        assert list(load_lock(edited)) == ["a", "c"]
    else:
        with pytest.raises(InputError, match=message):
            load_lock(edited)


def test_with_source_moves_a_version_or_a_commit(write):
    stack = load_stack(write(HEAD + VLLM + f'[sources.fork]\ngit = "x"\ncommit = "{COMMIT}"'))
    moved = stack.with_source("VLLM", "0.34.0").with_source("fork", "D" * 40)
    assert [source.pin for source in moved.sources.values()] == ["0.34.0", "d" * 40]
    assert stack.sources["vllm"].version == "0.35.0"
    with pytest.raises(InputError, match="40 hex digits"):
        stack.with_source("fork", "main")
