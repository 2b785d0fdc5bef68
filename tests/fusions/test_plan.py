"""What the role plans, for nodes that this machine cannot be."""

from types import SimpleNamespace

import pytest

from sparkfleet import fusions
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Cell
from sparkfleet.fusions.recipe import inputs, recipe_for
from sparkfleet.release.plan import Change, Note, Run
from sparkfleet.site.host_settings import read_settings
from sparkfleet.site.settings import Settings

WHEEL = {"fusions_triton_wheel": "/wheels/triton-3.7.2-py3-none-any.whl", "fusions_triton_sha256": "a" * 64}


class Bare(SimpleNamespace):
    __hash__ = object.__hash__

    def call(self, function):
        return {"outcome": None, "current": None, "on": False, "build": None, "has_objects": False} | self.has


def plan(machine, has=None, **settings):
    node = Bare(name="spark-1", facts={"machine": machine}, settings=Settings(**settings), has=has or {})
    items = list(
        fusions.environment.plan(Run([Cluster("lab", None, {node.name: node.settings}, [node])], True))
    )
    return {type(item): item for item in items}


def test_a_spark_gets_them_by_default_and_planning_downloads_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path))
    summary = plan("aarch64")[Change].summary
    assert "flaggems f7c55cb2fe1f, triton 2c35990a30e9 (compiled)" in summary
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("machine", "settings"), [("x86_64", {}), ("aarch64", {"fusions": False})])
def test_others_do_not(machine, settings):
    items = plan(machine, **settings)
    assert (list(items), items[Cell].text, items[Cell].ok) == ([Cell], "off", True)


@pytest.mark.parametrize(
    ("machine", "settings", "cause"),
    [("x86_64", {}, "is for aarch64, not x86_64"), ("aarch64", {"fusions_stack": "fusion"}, "no such stack")],
)
def test_a_stack_that_does_not_do_is_told_and_stops_nothing(machine, settings, cause):
    items = plan(machine, fusions=True, **settings)
    assert (set(items), items[Cell].ok) == ({Cell, Note}, False)
    assert cause in items[Note].text


def under_way(**changes):
    build = {"running": True, "waiting_for": None, "step": "Building triton with 3 jobs", "count": "4/9"}
    return {"build": build | {"inputs": inputs(recipe_for(Settings()), Settings())} | changes}


@pytest.mark.parametrize(
    ("build", "settings", "text", "change"),
    [
        ({}, {}, "building 4/9", None),
        ({"count": None}, {}, "building", None),
        ({"waiting_for": "the model to start"}, {}, "waiting", None),
        ({"running": False}, {}, "pending", "resume the fusions' build"),
        ({}, {"build_job_gib": 2}, "pending", "build and verify the fusions"),
        ({}, {"fusions_retry": True}, "pending", "build and verify the fusions"),
    ],
)
def test_a_build_under_way_is_left_alone_while_it_is_the_one_that_is_wanted(build, settings, text, change):
    items = plan("aarch64", under_way(**build), **settings)
    assert (items[Cell].text, items[Cell].ok) == (text, True)
    assert items[Change].summary.startswith(change) if change else Change not in items


def test_going_back_to_the_inputs_of_the_outcome_ends_the_build_of_others():
    recipe = recipe_for(Settings())
    outcome = {"inputs": inputs(recipe, Settings()), "state": "verified", "reason": "", "speed_ratio": 1.5}
    items = plan(
        "aarch64", under_way(inputs="other") | {"outcome": outcome, "current": recipe.id, "on": True}
    )
    assert items[Cell].text == "verified 1.50x"
    assert items[Change].summary.startswith("end the fusions' build")


def test_the_bundled_lock_is_for_the_cpu():
    pins = recipe_for(Settings()).pins
    assert {"torch", "transformers"} <= set(pins)
    assert not [name for name in pins if name.startswith(("nvidia", "cuda", "triton", "vllm"))]


def test_what_could_mend_a_build_changes_its_inputs():
    changes = [{}, WHEEL, {"wheelhouse": "/srv/wheels"}, {"build_job_gib": 2}, {"api_port": 9000}]
    first, *others, unrelated = (inputs(recipe_for(Settings(**c)), Settings(**c)) for c in changes)
    assert first == unrelated
    assert first not in others


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fusions_triton_sha256": None}, "the wheel needs one"),
        ({"fusions_triton_wheel": None}, "only its hash"),
        ({"fusions_triton_wheel": "/wheels"}, "a .whl file"),
        ({"fusions_triton_wheel": "https://me:hunter2@example.org/triton.whl"}, "holds credentials"),
    ],
)
def test_a_wheel_that_is_badly_named(change, cause):
    _, (message,) = read_settings({f"sparkfleet_{k}": v for k, v in (WHEEL | change).items() if v})
    assert cause in message
    assert "hunter2" not in message
