"""What counts as a return to the launch that a rollback left."""

import pytest

from sparkfleet.cluster.described import Described
from sparkfleet.serving import abandoned
from sparkfleet_runtime.node.serving import decide

GOOD = {"release": "r1", "artifact": "m1", "args": [], "env": {}}


@pytest.mark.parametrize(
    ("left", "later", "refused"),
    [
        ({"release": "r2"}, {"release": "r2"}, True),
        ({"release": "r2"}, {"release": "r2", "args": ["--other"]}, True),
        ({"release": "r2", "artifact": "m2"}, {"release": "r3", "artifact": "m2"}, False),
        ({"artifact": "m2"}, {"release": "r3", "artifact": "m2"}, True),
        ({"artifact": "m2"}, {}, False),
        ({"args": ["--bad"]}, {"args": ["--bad"], "env": {"A": "1"}}, True),
        ({"args": ["--bad"]}, {"args": ["--better"]}, False),
        ({"drafter": "d1"}, {}, False),
    ],
)
def test_only_what_set_it_apart_is_refused(left, later, refused):
    traits = [abandoned.trait(GOOD | left, GOOD)]
    assert bool(abandoned.find(traits, GOOD | later)) == refused
    assert decide.abandoning(traits, {}, GOOD | left) == []


def test_its_description_holds_no_value():
    trait = abandoned.trait(GOOD | {"env": {"HF_TOKEN": "secret"}}, GOOD)
    assert (
        abandoned.describe(trait, Described(GOOD, {}, {"sources": {}, "patches": {}}))
        == "the launch with other env"
    )
