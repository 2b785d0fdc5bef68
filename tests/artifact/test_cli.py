import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from sparkfleet.__main__ import main
from sparkfleet.synth import synthesize, tree
from sparkfleet_runtime.artifact import check
from sparkfleet_runtime.errors import InputError
from tests.artifact.support import SMALL, editing, part


def artifact(*args):
    return CliRunner().invoke(main, ["artifact", *map(str, args)], catch_exceptions=False)


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_default_model_is_made_and_checked_without_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from sparkfleet.__main__ import main; main()"
    command = [sys.executable, "-c", script, "artifact"]
    subprocess.run([*command, "synth", tmp_path], check=True)
    report = json.loads(subprocess.check_output([*command, "check", tmp_path, "--deep", "--json"]))
    tiers = {"2": 112, "3": 112, "4": 64}
    assert (report["ok"], report["problems"], report["layers"]) == (True, [], {"3": tiers, "4": tiers})


def test_check_prints_tiers_size_and_memory(sound):
    result = artifact("check", sound("hybrid"))
    tiers, size, ranks, *memory, contents_line, verdict = result.stdout.splitlines()
    assert tiers == "layers 3-4: 4 experts at K2, 3 experts at K3, 2 experts at K4"
    assert size == f"size: {sum(map(len, contents(sound('hybrid')).values())) / 2**20:.1f} MiB"
    assert ranks == "tensor-parallel ranks: 1, 2 or 4"
    assert [line.partition(": at least")[0] for line in memory] == [
        f"memory per rank at TP{n}" for n in (1, 2, 4)
    ]
    assert contents_line.startswith("contents: not read")
    assert (verdict, result.exit_code) == ("ok", 0)


def test_problems_exit_with_1_as_text_and_as_json(hybrid):
    (hybrid / part(0)).unlink()
    (hybrid / part(1, layer=4)).unlink()
    text, machine = artifact("check", hybrid), artifact("check", hybrid, "--json")
    report = json.loads(machine.stdout)
    assert (text.exit_code, machine.exit_code, report["ok"]) == (1, 1, False)
    assert text.stdout.splitlines() == [*report["problems"], "2 problems"]


def test_a_missing_chat_template_is_named(hybrid):
    (hybrid / "chat_template.jinja").unlink()
    result = artifact("check", hybrid)
    assert result.exit_code == 0 and result.stdout.startswith("warning: There is no chat template")
    with editing(hybrid / "tokenizer_config.json") as tokenizer:
        tokenizer["chat_template"] = "{{ messages }}"
    assert "warning" not in artifact("check", hybrid).stdout


def test_no_folder_exits_with_2(tmp_path):
    result = artifact("check", tmp_path / "absent", "--json")
    assert result.exit_code == 2 and "no such folder" in result.stderr
    assert json.loads(result.stdout)["ok"] is False


def test_synth_takes_a_layout_counts_and_a_k(tmp_path):
    options = ("--layout", "unsliced", "--experts", 4, "--layers", 6, "--k", 3)
    assert artifact("synth", tmp_path, *options).exit_code == 0
    assert check(tmp_path).layers == {"3": {"3": 4}, "4": {"3": 4}, "5": {"3": 4}}


def test_synth_leaves_an_occupied_folder_alone(hybrid):
    before = contents(hybrid)
    result = artifact("synth", hybrid)
    assert result.exit_code == 2 and "not an empty folder" in result.stderr
    assert contents(hybrid) == before


def test_the_seed_decides_the_bytes(sound, tmp_path):
    assert contents(synthesize(tmp_path / "same", **SMALL)) == contents(sound("hybrid"))
    other = synthesize(tmp_path / "other", seed=1, **SMALL)
    assert (other / part(0)).read_bytes() != (sound("hybrid") / part(0)).read_bytes()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"experts": 0}, "experts must be"),
        ({"width": 128}, "multiple of 512"),
        ({"tiers": {5: 288}}, "K of 2, 3 or 4"),
        ({"tiers": {(2, 2, 3): 288}}, "one K for each expert"),
        ({"layout": "gguf"}, "no layout 'gguf'"),
    ],
)
def test_an_impossible_model_writes_nothing(tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        synthesize(tmp_path / "model", **options)
    assert not (tmp_path / "model").exists()


def test_an_interrupted_synth_can_be_run_again(tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tree, "tokenizer_files", interrupt)
        synthesize(tmp_path, **SMALL)
    assert check(synthesize(tmp_path, **SMALL)).ok
