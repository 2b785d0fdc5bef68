"""The parts of a switch that need no hosts."""

import pytest

from sparkfleet.serving.proof import distance, typical_distance
from sparkfleet.serving.upkeep import kept
from sparkfleet.serving.wording import settings_diff
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.layout import Layout

SURE = {"a": -0.1, "b": -3.0}
FLIPPED = {"a": -1.0, "b": -1.5}
OTHER = {"x": -0.1}
TIED = {"a": -0.69, "b": -0.7}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([SURE, SURE], [SURE, SURE], 0),
        ([SURE, SURE], [SURE, {"a": -0.4, "b": -2.0}], 0.3),
        ([TIED, SURE], [{"a": -0.71, "b": -0.68}, {"x": -0.1}], 0.02),  # two texts from there on
        ([SURE], [{"x": -0.1}], 100),
        ([SURE], [{"a": float("nan")}], 100),
    ],
)
def test_distance_between_answers(old, new, expected):
    assert distance([old], [new]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ([[SURE, SURE, FLIPPED], [FLIPPED, SURE, SURE], [SURE] * 3], 0.3),
        ([[OTHER], [SURE] * 3, [SURE] * 3], 0),
        ([[FLIPPED] * 3, [FLIPPED] * 3, [SURE] * 3], 0.9),
        ([[SURE, SURE, OTHER], [SURE, SURE, OTHER], [SURE] * 3], 100 / 3),  # as after a rejected draft
        ([[OTHER]] * 3, 100),
    ],
)
def test_the_typical_distance_passes_over_a_stray_token_and_not_over_a_fault(new, expected):
    assert typical_distance([[SURE] * 3] * 3, new) == pytest.approx(expected)


@pytest.mark.parametrize(("keep", "expected"), [(0, "cp"), (1, "cp"), (2, "cpx"), (9, "cpxyz")])
def test_the_current_and_the_previous_release_are_kept_however_old(keep, expected):
    record = state.empty() | {"current": {"release": "c"}, "previous": {"release": "p"}}
    assert kept(list("xyzpc"), record, "release", keep) == list(expected)


def test_a_changed_secret_shows_as_a_masked_change():
    old = {"env": {"HF_TOKEN": "first", "PROXY": "http://me:one@gate", "LEVEL": "1"}}
    new = {"env": {"HF_TOKEN": "new-0451", "PROXY": "http://me:two@gate", "LEVEL": "2"}}
    diff = settings_diff("launch", old, new)
    assert {"+env.HF_TOKEN = ****", '+env.PROXY = "http://****@gate"', '+env.LEVEL = "2"'} <= set(
        diff.split("\n")
    )
    assert not any(secret in diff for secret in ("first", "new-0451", "one", "two"))


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "is not JSON"), ("[]", "is not a node's state"), ('{"format": 2}', "Upgrade sparkfleet")],
)
def test_a_state_that_cannot_be_read_is_named(tmp_path, text, message):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(SparkfleetError, match=message):
        state.read(Layout(tmp_path))
