import json
import sys

import pytest

from sparkfleet_runtime.fusions import decode, guards
from sparkfleet_runtime.fusions.__main__ import main
from tests.fusions.standins import ADD_RMSNORM, RMSNORM, ROPE

pytestmark = pytest.mark.usefixtures("checkout")


@pytest.fixture
def verify(capsys):
    def run(*arguments):
        code = main(["verify", "--json", *arguments])
        report = json.loads(capsys.readouterr().out)
        assert code == (report["state"] != "verified")
        return report

    return run


def test_right_kernels_are_verified_and_their_prints_kept_out_of_the_json(checkout, verify):
    checkout(rope=f"print('detecting a vendor')\n{ROPE}")
    report = verify()
    assert report["state"] == "verified"
    assert report["launches"] == {"rope": 4, "rmsnorm": 11, "add_rmsnorm": 4}
    assert report["speed_ratio"] > 0


def test_slower_kernels_are_called_so(verify, monkeypatch):
    def seconds(model):
        return 4.0 if hasattr(type(model.model.norm).forward, "__wrapped__") else 1.0

    monkeypatch.setattr(decode, "token_seconds", seconds)
    report = verify()
    assert (report["state"], report["speed_ratio"]) == ("verified", 0.25)
    assert "slower" in report["reason"]


@pytest.mark.parametrize(
    "fault",
    [
        {"rope": "def _rope_bf16_jit(*args): pass"},
        {"rope": ROPE.replace("low * cos - high", "low * cos + high")},
        {"rmsnorm": RMSNORM.replace(" * weight", "")},
        {"rmsnorm": RMSNORM.replace(" * weight", " * weight * 1.05")},
        {"rmsnorm": RMSNORM.replace("eps=eps", "eps=float('nan')")},
        {"add_rmsnorm": ADD_RMSNORM.replace("residual += x", "residual += 0.9 * x")},
    ],
)
def test_wrong_kernels_are_not_verified(checkout, verify, fault):
    checkout(**fault)
    report = verify()
    assert (report["state"], report["reason"][:13]) == ("active", "wrong results")


def test_a_layer_that_overwrites_its_input_is_not_verified(verify, monkeypatch):
    monkeypatch.setattr(guards, "_copy", lambda tensor: tensor)
    assert verify()["reason"].startswith("wrong results: inputs_embeds")


def test_kernels_that_are_never_reached_are_not_verified(verify, monkeypatch):
    monkeypatch.setattr(guards, "_one_token", lambda *_: False)
    report = verify()
    assert (report["state"], report["reason"]) == ("active", "the decode never reached rope.")


def test_what_is_missing_is_named(checkout, verify, monkeypatch, tmp_path):
    def says(state, cause):
        report = verify()
        return report["state"] == state and cause in report["reason"]

    checkout(rmsnorm="import triton_extras")
    assert says("installed", "No module named 'triton_extras'")
    sys.modules["triton.backends"].backends = {"nvidia": None}
    assert says("installed", "no CPU backend")
    (tmp_path / "src/flag_gems/runtime").rename(tmp_path / "gone")
    assert says("installed", "has no ARM fusions")
    monkeypatch.setenv("FLAGGEMS_SOURCE", str(tmp_path / "gone"))
    assert says("absent", "has no src/flag_gems")
    monkeypatch.delenv("FLAGGEMS_SOURCE")
    assert says("absent", "has no FlagGems")


def test_a_model_of_ones_own(verify, tmp_path, capsys):
    decode.tiny("qwen3").save_pretrained(tmp_path / "qwen")
    assert verify("--model", str(tmp_path / "qwen"))["state"] == "verified"
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(SystemExit, match="2"):
        verify("--model", str(tmp_path))
    assert "it is a gpt2 model" in capsys.readouterr().err
