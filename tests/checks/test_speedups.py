"""Which speed-ups a launch gets: from the settings, the model and the check's verdict."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sparkfleet.checks.trial import Trial
from sparkfleet.cluster.launch import launch_of
from sparkfleet.cluster.speedups import DRAFTING, EIGHT_BITS
from sparkfleet.cluster.values import KnownModel
from sparkfleet.models import assumed
from sparkfleet.serving import fast_launch
from sparkfleet.site.host_settings import read_settings
from sparkfleet.site.settings import Settings
from sparkfleet.site.stack import load_stack
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.builds import releases, stamps
from sparkfleet_runtime.node.checks import unit
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.plugin.launch import PREFILL_CHUNK, QUANTIZATION_INT8
from tests.plugin.launches import ADDRESSES, gb10_run
from tests.plugin.official import STACKS

BOTH = [DRAFTING, EIGHT_BITS]
PLAIN = {"exl3": False, "mtp_experts": None}
NO_MTP = {"mtp_experts": None, "mtp_absence": "it has no MTP layer"}
NGRAM = """--speculative_config='{"method": "ngram"}'"""


def run_of(nodes, model=None, **settings):
    run = gb10_run(nodes, **settings)
    run.items.append(KnownModel(run.clusters[0], lambda: replace(assumed("cuda"), **model or {})))
    return run


def choice(failures, deployed=None, model=None, **settings):
    run = run_of([SimpleNamespace(name=name) for name in ADDRESSES], model, **settings)
    plain = launch_of(run, run.clusters[0], "artifact")
    return fast_launch.choose(run, run.clusters[0], plain, None, failures, deployed)


def speedups_in(launch):
    """By its arguments, which must agree with its own account."""
    words = {DRAFTING: "--speculative-config", EIGHT_BITS: QUANTIZATION_INT8}
    found = [name for name, word in words.items() if word in launch["args"]]
    assert launch.get("speedups", []) == found
    return found


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"drafter": False}, ("none", "auto")),
        ({"drafter": "Off"}, ("none", "auto")),
        ({"drafter": " None "}, ("none", "auto")),
        ({"drafter": True, "dense_bits": "16"}, ("mtp", 16)),
        ({"drafter": "MTP", "dense_bits": "Auto"}, ("mtp", "auto")),
        ({"drafter": "spark-2:/models/Draft", "dense_bits": 8}, ("spark-2:/models/Draft", 8)),
    ],
)
def test_the_settings_as_people_write_them(given, expected):
    settings, mistakes = read_settings({f"sparkfleet_{name}": value for name, value in given.items()})
    assert (mistakes, (settings.drafter, settings.dense_bits)) == ([], expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dense_bits": 4}, "sparkfleet_dense_bits: expected 'auto', 8 or 16, found 4"),
        ({"dense_bits": False}, "sparkfleet_dense_bits: expected 'auto', 8 or 16"),
        ({"drafter_revision": "two words"}, "sparkfleet_drafter_revision: expected a branch, a tag"),
        ({"drafter": "hf://org/draft@main"}, "with the commit in sparkfleet_drafter_revision"),
    ],
)
def test_mistakes_in_the_settings(given, message):
    (mistake,) = read_settings({f"sparkfleet_{name}": value for name, value in given.items()})[1]
    assert message in mistake


@pytest.mark.parametrize(
    ("options", "expected", "said"),
    [
        ({}, BOTH, ""),
        ({"dense_bits": 16}, [DRAFTING], ""),
        ({"drafter": "none"}, [EIGHT_BITS], ""),
        ({"model": PLAIN}, [], ""),
        ({"model": NO_MTP}, [EIGHT_BITS], "served without drafting: it has no MTP layer"),
        ({"model": NO_MTP, "drafter": "mtp"}, [EIGHT_BITS], "served without drafting"),
        ({"engine_args": NGRAM}, [EIGHT_BITS], "your own --speculative-config"),
        ({"engine_args": "-sc.method=ngram"}, [EIGHT_BITS], "your own --speculative-config"),
        ({"drafter": "/no/such/folder"}, [EIGHT_BITS], "names no usable model"),
    ],
)
def test_what_a_launch_gets_once_the_check_has_passed(options, expected, said):
    chosen = choice({}, **options)
    assert (speedups_in(chosen.launch), chosen.wish.refusals) == (expected, [])
    assert [said in line for line in chosen.absences()] == ([True] if said else [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": PLAIN, "dense_bits": 8}, "sparkfleet_dense_bits: 8 is for a model with EXL3 experts"),
        ({"model": PLAIN, "drafter": "mtp"}, "put vLLM's --speculative-config in sparkfleet_engine_args"),
        ({"engine_args": NGRAM, "drafter": "mtp"}, "both say what drafts"),
    ],
)
def test_what_is_asked_for_and_cannot_be_had_is_refused(options, message):
    (refusal,) = choice({}, **options).wish.refusals
    assert message in refusal


def test_an_untried_speedup_is_added_only_by_name_with_the_check_skipped():
    assert speedups_in(choice(None).launch) == []
    assert speedups_in(choice(None, dense_bits=8, drafter="mtp").launch) == []
    skipped = choice(None, skip_checks=["engine"], dense_bits=8)
    assert speedups_in(skipped.launch) == [EIGHT_BITS]
    assert "To have it untried, set sparkfleet_drafter: mtp" in skipped.absences()[0]
    assert speedups_in(choice({DRAFTING: "x"}, skip_checks=["engine"]).launch) == [EIGHT_BITS]
    assert speedups_in(choice({DRAFTING: "x"}, skip_checks=["engine"], drafter="mtp").launch) == BOTH


def test_a_check_that_cannot_run_takes_nothing_from_the_launch_that_serves():
    serving = choice({}).launch
    assert choice(None, serving).launch == serving
    assert speedups_in(choice(None, serving, dense_bits=16).launch) == [DRAFTING]
    assert speedups_in(choice(None, serving | {"drafter": "another"}).launch) == [EIGHT_BITS]
    for other in ("release", "artifact"):
        assert speedups_in(choice(None, serving | {other: "older"}).launch) == []
    assert speedups_in(choice({EIGHT_BITS: "x"}, serving).launch) == [DRAFTING]


@pytest.mark.parametrize(
    ("in_the_stack", "in_the_settings", "named"),
    [(None, None, False), (PREFILL_CHUNK, None, False), (512, None, True), (512, 1024, False)],
)
def test_a_stack_that_hides_the_default_prefill_chunk_is_named(
    tmp_path, in_the_stack, in_the_settings, named
):
    shutil.copy(STACKS / "gb10.lock", tmp_path)
    flag = f'"--max-num-batched-tokens={in_the_stack}",' if in_the_stack else ""
    text = (STACKS / "gb10.toml").read_text().replace("args = [", f"args = [{flag}")
    (tmp_path / "gb10.toml").write_text(text)
    run = run_of([], engine_args=f"--max-num-batched-tokens {in_the_settings}" if in_the_settings else "")
    cluster = replace(run.clusters[0], stack=load_stack(tmp_path / "gb10.toml"))
    lines = list(fast_launch.held_chunk(run, cluster))
    assert [f"at 512 tokens. To have this model's default of {PREFILL_CHUNK}" in line for line in lines] == [
        True
    ] * named


class Scripted:
    """A node whose engine ends as `verdict` says of the speed-ups in its arguments."""

    def __init__(self, rank, layout, verdict):
        self.name, self.rank, self.settings = f"spark-{rank + 1}", rank, Settings()
        self.layout, self.verdict, self.starts = layout, verdict, []

    def call(self, function, *args):
        if function is unit.start:
            self.starts.append(
                "d" * ("--speculative-config" in args[1]["args"])
                + "8" * (QUANTIZATION_INT8 in args[1]["args"])
            )
        elif function is unit.outcome:
            state = self.verdict(self.starts[-1])
            outcome = {"state": state, "text": f"<{self.starts[-1]}>", "backend": None}
            return outcome if self.rank == (0 if state == "passed" else 2) else None
        elif function in (unit.free_ports, unit.ensure_firewall, unit.stop):
            return {}
        else:
            return function(self.layout, *args)
        return None


@pytest.fixture
def tried(tmp_path, monkeypatch):
    """Makes four nodes on which the release is built, and returns a function for a fresh look at them."""
    monkeypatch.setattr(releases, "is_built", lambda *_: True)

    def make(verdict):
        nodes = [Scripted(rank, Layout(tmp_path / str(rank)), verdict) for rank in range(4)]

        def look(**settings):
            run = run_of(nodes, **settings)
            return Trial(run, run.clusters[0])

        return nodes, look

    return make


@pytest.mark.parametrize(
    ("failing", "starts", "blamed"),
    [
        ([], ["d8"], {}),
        (["d8", "d"], ["d8", "8"], {DRAFTING: "<d8>"}),
        (["d8"], ["d8", "8"], {DRAFTING: "<d8>"}),
        (["d8", "8"], ["d8", "8", "d"], {EIGHT_BITS: "<8>"}),
        (["d8", "8", "d"], ["d8", "8", "d", ""], {DRAFTING: "<d>", EIGHT_BITS: "<8>"}),
    ],
)
def test_the_check_finds_which_speedup_is_at_fault(tried, failing, starts, blamed):
    nodes, look = tried(lambda start: "failed" if start in failing else "passed")
    look().perform("engine", nodes)
    assert [node.starts for node in nodes] == [starts] * 4
    assert {name: why.split()[:2] for name, why in look().failures().items()} == {
        name: ["spark-3:", text] for name, text in blamed.items()
    }
    assert look().due("engine") == []
    assert look(speedups_retry=True).due("engine") == (nodes if blamed else [])


def test_a_plain_launch_that_fails_too_stops_the_deploy(tried):
    nodes, look = tried(lambda start: "failed")
    with pytest.raises(
        SparkfleetError, match=r"fails the check engine, so nothing was switched.\nspark-3: <>"
    ):
        look().perform("engine", nodes)
    assert look().failures() is None


def test_a_failure_also_names_the_errors_of_ranks_that_outlived_it(tried):
    nodes, look = tried(lambda start: "failed")
    nodes[3].layout.logs.mkdir(parents=True)
    nodes[3].layout.logs.joinpath("check-engine.log").write_text("AttributeError: no buffers\n")
    with pytest.raises(SparkfleetError, match="The first error on spark-4: AttributeError: no buffers"):
        look(drafter="none", dense_bits=16).perform("engine", nodes)


def test_a_check_that_gives_way_halfway_blames_nothing(tried):
    nodes, look = tried(lambda start: "failed" if "d" in start else "postponed")
    assert [outcome["state"] for outcome in look().perform("engine", nodes).values()] == ["postponed"]
    assert look().failures() is None


def test_a_verdict_stands_only_for_the_same_model_and_on_all_four_nodes(tried):
    nodes, look = tried(lambda start: "passed")
    trial = look()
    outcome = trial.perform("engine", nodes)[nodes[0]]
    assert look().failures() == {}
    assert look(model={"mtp_experts": "exl3"}).failures() is None
    stamps.record(
        nodes[3].layout, trial.launch, "engine", outcome | {"left_out": {DRAFTING: "x"}}, trial.subject
    )
    assert (look().failures(), look().due("engine")) == (None, nodes)


def test_a_plain_model_has_no_backend_to_check(tried):
    nodes, look = tried(lambda start: "passed")
    assert (look().due("backend"), look(model=PLAIN).due("backend")) == (nodes, [])


def test_the_flags_are_never_put_off(tried):
    _, look = tried(lambda start: "postponed")
    trial = look()
    with pytest.raises(SparkfleetError, match=r"ran out of memory .* nothing was switched"):
        trial.perform("flags", trial.cluster.nodes[2:3])
    assert look().due("flags") == trial.cluster.nodes[:1]
