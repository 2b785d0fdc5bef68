"""The parts of a switch that need no hosts."""

import pytest

from sparkfleet.serving.differences import of_settings
from sparkfleet.serving.upkeep import kept
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.serving import decide
from sparkfleet_runtime.node.serving.logprobs import distance, typical_distance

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
    assert kept(list("xyzpc"), list("cp"), [], keep) == list(expected)


def test_what_is_kept_for_a_profile_takes_no_place_of_an_old_release():
    assert kept(list("xyzpc"), list("cp"), list("xc"), keep=2) == list("cpyx")


def test_a_changed_secret_shows_as_a_masked_change():
    old = {"env": {"HF_TOKEN": "first", "PROXY": "http://me:one@gate", "LEVEL": "1"}}
    new = {"env": {"HF_TOKEN": "new-0451", "PROXY": "http://me:two@gate", "LEVEL": "2"}}
    assert of_settings(old, new) == [
        "variable HF_TOKEN: **** -> ****",
        "variable LEVEL: 1 -> 2",
        "variable PROXY: **** -> 'http://****@gate'",
    ]


def look(halted=False, cpu_ticks=0):
    return {"halted": halted, "cpu_ticks": cpu_ticks, "compiling": False}


@pytest.mark.parametrize(
    ("before", "after", "frozen"),
    [
        ([look(), look(), look(True), look()], [look(), look(), look(True), look()], [2]),
        ([look(), look(True), look(), look()], [look(), look(), look(), look()], []),  # one read of a disk
        ([look()] * 4, [look(False, 9), look(), look(False, 9), look(False, 9)], [1]),
        ([look()] * 4, [look(False, 9), look(), look(), look()], []),  # workers that sleep while they wait
        ([look()] * 4, [look(False, 9)] * 4, []),
        ([look()] * 2, [look(False, 9), look()], []),
    ],
)
def test_a_rank_is_called_frozen_only_if_it_stands_out(before, after, frozen):
    assert decide.frozen_ranks(dict(enumerate(before)), dict(enumerate(after))) == frozen


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([(3, "running"), (4, "running")], (4, "running")),
        ([(3, "stopped"), (4, "running")], (4, "stopped")),
        ([(0, "stopped"), (4, "running")], (4, "running")),  # a new node
        ([], (0, "stopped")),
    ],
)
def test_what_nodes_that_differ_amount_to(states, expected):
    merged = decide.merged(
        [state.empty() | {"serial": serial, "wanted": wanted} for serial, wanted in states], "lab", 4
    )
    assert (merged["serial"], merged["wanted"]) == expected
