"""What a plan learns of a model's size: from a folder, from the Hub's names, and from older notes."""

import json

import pytest

from sparkfleet.synth import synthesize
from sparkfleet_runtime.artifact import check
from sparkfleet_runtime.artifact.contents import FolderContents
from sparkfleet_runtime.artifact.summary import foresee, summarize
from sparkfleet_runtime.node.artifacts import origins, survey
from sparkfleet_runtime.node.layout import Layout


def summary_of(root):
    return summarize(FolderContents(root), check(root))


def as_four_ranks_noted_it(summary, root):
    report = check(root)
    new = ("weight_bytes", "mtp_bytes", "tensor_sizes")
    kept = {key: value for key, value in summary.items() if key not in new}
    return kept | {"rank_bytes": report.rank_bytes, "mtp_rank_bytes": report.mtp_rank_bytes}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return synthesize(tmp_path_factory.mktemp("model"), "q4", experts=2, hidden=128, width=1024, mtp="exl3")


@pytest.mark.parametrize("layout", ["q4", "unsliced"])
@pytest.mark.parametrize(("width", "sizes"), [(512, [1, 2, 4]), (1024, [1, 2, 4, 8])])
def test_the_hubs_names_tell_the_sizes_that_the_check_finds(tmp_path, layout, width, sizes):
    root = synthesize(tmp_path, layout, experts=2, hidden=128, width=width, layers=4)
    contents = FolderContents(root)
    shards = {shard: (root / shard).stat().st_size for shard in contents.shards}
    foreseen, checked = foresee(contents, shards), summary_of(root)
    assert foreseen["tensor_sizes"] == checked["tensor_sizes"] == sizes
    assert 0 < checked["weight_bytes"] < foreseen["weight_bytes"] == sum(shards.values())


def test_an_older_note_of_a_hub_revision_is_converted(model, tmp_path):
    layout, summary = Layout(tmp_path), summary_of(model)
    old = as_four_ranks_noted_it(summary, model)
    origins.remember(layout, "name", {"version": 1, "files": {}, "warnings": [], "summary": old})
    assert origins.recall(layout, "name")["summary"] == summary


def test_an_older_listing_of_a_folder_is_renewed_without_hashing(model):
    fresh = json.loads(json.dumps(survey.survey(str(model), None)))
    old = fresh | {"summary": as_four_ranks_noted_it(fresh["summary"], model)}
    assert survey.look(str(model), old, []) == fresh
