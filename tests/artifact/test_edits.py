"""A model as its owner keeps it: what was edited is named, with no --deep, and served as it is."""

import json
import os
import shutil

import pytest
from click.testing import CliRunner

from sparkfleet.__main__ import main
from sparkfleet_runtime.artifact import check
from sparkfleet_runtime.node.artifacts.survey import survey
from tests.artifact.plain import write_plain
from tests.artifact.support import COMMIT, CONFIG, as_cached, as_downloaded, assert_listed, editing, part
from tests.sync.support import flip_last_byte, hashes

TEMPLATE = "chat_template.jinja"


def assert_served_as_edited(root, *names):
    result = CliRunner().invoke(main, ["artifact", "check", str(root), "--json"])
    assert (result.exit_code, json.loads(result.stdout)["edited"]) == (0, list(names))
    text = CliRunner().invoke(main, ["artifact", "check", str(root)]).stdout
    found = survey(str(root), None)
    assert found["problems"] == check(root, deep=True).problems == []
    for name in names:
        assert f"warning: {name}: " in text
        assert_listed(found["warnings"], name, "served as edited")
        assert found["files"][name][1] == hashes(root)[name]


def test_files_that_the_publishers_manifest_hashes(copy):
    root = copy("q4")
    assert_served_as_edited(root)
    with editing(root / CONFIG) as config:
        config["text_config"]["max_position_embeddings"] = 4096
    (root / TEMPLATE).write_text("{{ messages }}")
    assert_served_as_edited(root, TEMPLATE, CONFIG)

    flip_last_byte(root / part(1))
    (problem,) = survey(str(root), None)["problems"]
    assert problem.startswith(f"{part(1)}: its sha256 is")


@pytest.mark.parametrize("slip", ['"num_hidden_layers": 5,,', '"num_hidden_layers": "5",'])
def test_a_slip_in_an_edited_config_does_not_send_the_owner_to_fetch_the_weights(copy, slip):
    root = copy("q4")
    config = root / CONFIG
    config.write_text(config.read_text().replace('"num_hidden_layers": 5,', slip))
    for problems in (check(root).problems, survey(str(root), None)["problems"]):
        assert_listed(problems, CONFIG, "Correct this file")
        assert not any("artifact again" in problem for problem in problems)


@pytest.mark.parametrize("download", [as_cached, as_downloaded])
def test_a_template_that_is_added_and_a_config_that_is_replaced_by_an_older_file(tmp_path, download):
    root = download(write_plain(tmp_path / "model"))
    assert_served_as_edited(root)
    (root / TEMPLATE).write_text("{{ messages }}")
    mine = write_plain(tmp_path / "mine", max_position_embeddings=64) / CONFIG
    os.utime(mine, (0, 0))
    shutil.move(mine, root / CONFIG)
    assert_served_as_edited(root, TEMPLATE, CONFIG)


def test_a_template_from_a_later_commit(tmp_path):
    (write_plain(tmp_path) / TEMPLATE).write_text("{{ messages }}")
    note = as_downloaded(tmp_path) / f".cache/huggingface/download/{TEMPLATE}.metadata"
    note.write_text(note.read_text().replace(COMMIT, "1" * 40))
    assert_served_as_edited(tmp_path, TEMPLATE)
