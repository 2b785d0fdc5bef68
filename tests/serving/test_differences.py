"""How a plan and the history put the change from one launch to the next."""

import pytest

from sparkfleet.cluster.described import Described, label_of_release
from sparkfleet.serving.differences import between
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.serving import decide, history

COMMIT = "0123456789abcdef" * 2 + "01234567"
LAUNCH = {
    "release": "r1",
    "artifact": "m1",
    "served_name": "a",
    "addresses": ["192.0.2.1"],
    "args": ["--max-num-seqs", "8", "--enforce-eager"],
    "env": {},
}
LABEL = {
    "sources": {"exllamav3": "1.6.5", "vllm": "0.34.0"},
    "patches": {"one": "d1"},
    "model": "org/A",
    "model_source": f"hf://org/A@{COMMIT}",
}
OLD = Described(LAUNCH, {}, LABEL)


@pytest.mark.parametrize(
    ("launch", "label", "news", "lines"),
    [
        (
            {"release": "r2"},
            {"sources": {"exllamav3": "1.6.5", "vllm": COMMIT}},
            "vllm 0123456789ab",
            ["vllm 0.34.0 -> 0123456789ab"],
        ),
        (
            {"release": "r2"},
            {"patches": {"one": "d2", "two": "d3"}},
            "vllm 0.34.0 with other patches",
            ["patch edited: one", "patch added: two"],
        ),
        (
            {"release": "r2"},
            {},
            "another build of vllm 0.34.0",
            ["release r1 -> r2: the lock, a patch, a build option or sparkfleet's runtime differs"],
        ),
        ({"artifact": "m2"}, {"model": "org/B"}, "org/B", ["model org/A -> org/B"]),
        (
            {"artifact": "m2"},
            {"model_source": "hf://org/A@" + "f" * 40},
            "another version of org/A",
            ["model hf://org/A@0123456789ab -> hf://org/A@ffffffffffff"],
        ),
        ({"artifact": "m2"}, {}, "another version of org/A", ["model org/A: other files"]),
        # The same files from another folder, and the same patch under another name, change nothing.
        (
            {"served_name": "b"},
            {"model": "copy", "patches": {"renamed": "d1"}},
            "new settings",
            ["sparkfleet_served_name: a -> b"],
        ),
        (
            {"args": ["--max-num-seqs", "4", "--seed", "1"], "tls": True},
            {},
            "new settings",
            [
                "flag --max-num-seqs 8 -> 4",
                "flag added: --seed 1",
                "flag dropped: --enforce-eager",
                "TLS: off -> on",
            ],
        ),
        (
            {"args": ["--enforce-eager", "--max-num-seqs", "8"]},
            {},
            "new settings",
            ["the same flags, in another order or number"],
        ),
        ({"drafter": "d1"}, {"drafter": "/models/d"}, "new settings", ["drafter none -> /models/d"]),
    ],
)
def test_only_what_changes_is_named(launch, label, news, lines):
    new = Described(LAUNCH | launch, {}, LABEL | label)
    assert new.news_since(OLD) == news
    assert between(OLD, new) == lines


def test_a_launch_of_the_last_release_is_named_from_its_release():
    patches = [{"name": "one", "verdict": "applies"}, {"name": "idle", "verdict": "not-needed"}]
    old = Described(LAUNCH, {}, label_of_release({"sources": {"vllm": "0.33.0"}, "patches": patches}))
    assert old.title == "a with vllm 0.33.0"
    assert between(old, Described(LAUNCH | {"release": "r2"}, {}, LABEL)) == [
        "exllamav3 none -> 1.6.5",
        "vllm 0.33.0 -> 0.34.0",
    ]


def test_the_history_keeps_no_value_that_could_be_from_the_vault():
    new = Described(LAUNCH | {"env": {"LICENCE": "looks-harmless", "LEVEL": "2"}}, {}, LABEL)
    assert between(OLD, new)[-1] == "variable added: LICENCE=looks-harmless"
    assert between(OLD, new, to_keep=True) == ["variable added: LEVEL=2", "variable added: LICENCE=****"]


def test_an_event_is_short_and_quotes_no_variable_whatever_the_engine_says():
    trial = LAUNCH | {"env": {"LICENCE": "looks-harmless"}, "token": "t"}
    stored = state.empty() | {"trial": trial, "terms": {"otherwise": "running"}}
    stored = history.with_event(stored, {"token": "t", "outcome": "open", "changes": ["x" * 9999] * 99})
    verdict = decide.failed("t", "bad licence looks-harmless\n" * 999)
    [event] = decide.settled(stored, verdict)["history"]
    assert event["reason"].startswith("bad licence **** bad")
    assert event["changes"][-1] == "88 more changes"
    assert len(str(event)) < 3000
