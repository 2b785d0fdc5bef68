"""Metadata as editors save it, and metadata that is nonsense."""

import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkfleet_runtime.artifact import ArtifactError, check, open_artifact
from tests.artifact.support import (
    BITMAP,
    CONFIG,
    INDEX,
    MANIFEST,
    assert_listed,
    assert_only_warned,
    editing,
    part,
    read,
)

METADATA = [CONFIG, INDEX, BITMAP, MANIFEST, part(0, "json")]


def test_a_byte_order_mark_and_crlf_change_nothing(hybrid):
    before = check(hybrid)
    for path in (hybrid / name for name in METADATA):
        path.write_text("\n" + path.read_text(), encoding="utf-8-sig", newline="\r\n")
    after = check(hybrid)
    assert (after.problems, after.layers, after.rank_bytes) == ([], before.layers, before.rank_bytes)
    assert_listed(after.warnings, CONFIG, "byte order mark")


def test_the_bitmap_may_pad_its_layers_and_map_its_experts(hybrid):
    with editing(hybrid / BITMAP) as bitmap:
        bitmap["layers"] = {
            f"0{layer}": {"expert_k": dict(enumerate(entry["expert_k"]))}
            for layer, entry in bitmap["layers"].items()
        }
    assert check(hybrid).ok


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"state": "PASS",}', "line 1 column"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b"[1]", "expected a JSON object"),
        (b'{"state": "FAIL", "state": "PASS"}', "'state' is listed twice"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_unreadable_json_is_named(copy, data, words):
    root = copy("sidecars")
    (root / BITMAP).write_bytes(data)
    (problem,) = check(root).problems
    assert problem.startswith(BITMAP) and words in problem


@pytest.mark.parametrize("name", [BITMAP, MANIFEST, part(0, "json")])
def test_a_record_that_is_not_needed_may_be_unreadable(hybrid, name):
    (hybrid / name).write_text("<html>")
    assert_only_warned(hybrid, name, "not valid JSON")


@pytest.mark.parametrize("name", METADATA)
def test_a_huge_file_is_not_read(hybrid, name):
    os.truncate(hybrid / name, 1 << 40)
    report = check(hybrid)
    assert_listed(report.problems if name in (CONFIG, INDEX) else report.warnings, name, "over the limit")


def test_one_cause_does_not_flood_the_list(copy):
    root = copy("sidecars")
    with editing(root / BITMAP) as bitmap:
        bitmap["layers"]["3"]["tail_k2"] *= 10_000
    assert len(check(root).problems) == 1


_TEXT = st.text(max_size=4) | st.sampled_from(["\ud800", "\0", "..", "/", ".", "layers", "x" * 5000])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=4,
)


def mutate(data, node):
    key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3)):
        mutate(data, node[key])
    else:
        node[key] = data.draw(_VALUES)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*METADATA, part(0)])
def test_any_wrong_value_gives_a_printable_message_or_none(sound, tmp_path, name):
    root = shutil.copytree(sound("hybrid"), tmp_path / "model")
    original = (root / name).read_bytes()
    shard = name.endswith(".safetensors")
    end = 8 + int.from_bytes(original[:8], "little")

    @settings(max_examples=60, deadline=None, database=None, derandomize=True)
    @given(st.data())
    def holds(data):
        contents = json.loads(original[8:end]) if shard else read(sound("hybrid") / name)
        mutate(data, contents)
        text = json.dumps(contents).encode()
        (root / name).write_bytes(len(text).to_bytes(8, "little") + text + original[end:] if shard else text)
        report = check(root)
        assert all(
            problem.isprintable() and len(problem) < 1000 for problem in report.problems + report.warnings
        )
        try:
            open_artifact(root).experts(3, 0)
        except ArtifactError:
            assert not report.ok

    holds()
