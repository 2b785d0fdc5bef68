"""Our reading of vLLM's flags, and the check `flags`, against the official release's own parser."""

import pytest

from sparkfleet.site import engine_flags
from tests.plugin import official
from tests.plugin.flag_table import table

pytestmark = pytest.mark.slow

# What vLLM makes of each must be what it makes of our reading, written out in full.
LINES = [
    "--hos 0.0.0.0 --api-k a b --hf-tok=c --port 1 --por=2",
    "-tp 2 -pp=2 -n4 -r=1 -qfp8 -O2 -dc {}",
    "-t 8 -O 1 -ep --seed -1 --tokenizer t --tokenizer-m slow",
    "--kv-cache-memory 2G --max_model_len=1k --device-memory-util 0.5",
    "--enable-prefix-caching --disable-prefix-caching --enable-custom-all-reduce --no-trust-rem",
    "-sc.method ngram -sc.num_speculative_tokens=2 --hf_overrides.a_b.c -x",
]
CHECKED = {
    "good": [["--max-model-len", "1k"], ["-cc.mode", "0"], ["--reasoning-parser", "glm45"]],
    "wrong": [["--max-modle-len", "9"], ["--enforce-eager"], ["--dtype", "fp9"], ["--swap-space=4"]],
    "parsers": [["--reasoning-parser=glm54"], ["--enable-auto-tool-choice"], ["--tool-call-parser=glm74"]],
    "together": [["--enable-auto-tool-choice"]],
}
SNIPPET = """
import contextlib, io, json, sys
from sparkfleet_runtime.plugin import flags
from tests.plugin.inside import flag_rows, parse

def check(words):
    sys.argv = ["", json.dumps([["serve", "/nonexistent"], words])]
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        flags.main()
    return json.loads(printed.getvalue().splitlines()[-1])["refusals"]

result = {
    "rows": flag_rows(),
    "pairs": [[vars(parse(["m", *words])) for words in pair] for pair in given["pairs"]],
    "checked": {name: check(words) for name, words in given["checked"].items()},
}
"""


def in_full(words):
    written = []
    for flag in engine_flags.parse(words):
        assert flag.name in engine_flags.known().counts
        written += [flag.name if flag.key is None else f"{flag.name}.{flag.key}", *flag.values]
    return written


@pytest.fixture(scope="module")
def found():
    pairs = [[line.split(), in_full(line.split())] for line in LINES]
    return official.run(SNIPPET, {"pairs": pairs, "checked": CHECKED})


def test_the_table_is_that_of_the_pinned_release(found):
    assert engine_flags.TABLE.read_text() == table(found["rows"]), "Run python -m tests.plugin.flag_table"


def test_we_read_every_spelling_as_vllm_does(found):
    for line, (as_given, as_read) in zip(LINES, found["pairs"], strict=True):
        assert as_given == as_read, line


def test_the_check_names_all_that_vllm_refuses(found):
    assert found["checked"]["good"] == []
    for flag, refusal in zip(
        ("--max-modle-len", "--dtype", "--swap-space"), found["checked"]["wrong"], strict=True
    ):
        assert flag in refusal
    reasoning, tools = found["checked"]["parsers"]
    assert "no 'glm54'" in reasoning and "no 'glm74'" in tools
    (refusal,) = found["checked"]["together"]
    assert "requires --tool-call-parser" in refusal
