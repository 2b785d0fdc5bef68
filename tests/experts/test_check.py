import json
import os
import subprocess
import sys
import threading

import pytest
import torch

from sparkfleet_runtime.experts import backends
from sparkfleet_runtime.experts.__main__ import main
from sparkfleet_runtime.experts.backends.reference import Reference
from sparkfleet_runtime.experts.check import check, judge_apart

CPU = torch.device("cpu")


class Unclamped(Reference):
    name = "unclamped"

    def __init__(self, packed, limit):
        super().__init__(packed, torch.inf)


class Dropping(Reference):
    name = "dropping"

    def __call__(self, states, ids, weights, out_dtype):
        return super().__call__(
            states, ids.where(torch.arange(len(ids))[:, None] < 512, -1), weights, out_dtype
        )


class Poisoned(Reference):
    name = "poisoned"

    def __call__(self, states, *rest):
        return super().__call__(states * (torch.nan if len(states) == 5 else 1), *rest)


class Raising(Reference):
    name = "raising"

    def __call__(self, *inputs):
        raise RuntimeError("no kernel image\nand a long explanation")


class Exiting(Reference):
    name = "exiting"

    def __call__(self, *inputs):
        os.write(1, b"last words\n")
        os._exit(1)


@pytest.mark.parametrize(
    ("faulty", "reason"),
    [
        (Unclamped, "from the float64 reference"),
        (Dropping, "from the float64 reference"),
        (Poisoned, "gave NaN"),
        (Raising, "failed with RuntimeError: no kernel image"),
    ],
)
def test_a_faulty_backend_fails_and_auto_passes_it_over(monkeypatch, faulty, reason):
    monkeypatch.setattr(backends, "BACKENDS", {faulty.name: faulty, "reference": Reference})
    named, auto = check(faulty.name, CPU), check("auto", CPU)
    assert (named.backend, named.ok) == (faulty.name, False)
    assert reason in named.reason
    assert (auto.backend, auto.ok) == ("reference", True)
    assert auto.reason.startswith(f"{named.reason}; reference is")


@pytest.mark.parametrize(("size", "widths"), [(1, {512, 128}), (2, {256, 128}), (4, {128})])
def test_it_tries_the_widths_of_both_layouts(monkeypatch, size, widths):
    """On a CPU, at a quarter of their size."""
    seen = set()

    class Watched(Reference):
        def __init__(self, packed, limit):
            super().__init__(packed, limit)
            seen.add(packed.width)

    monkeypatch.setattr(backends, "BACKENDS", {"reference": Watched})
    assert main(["check", "--device=cpu", f"--tp-size={size}"]) == 0
    assert seen == widths


@pytest.mark.slow
def test_survives_a_backend_that_ends_its_process(capfd):
    assert judge_apart(Exiting, CPU, [512]) == ("exiting", False, None, "crashed its process", None)
    assert capfd.readouterr().out == ""


class Hanging(Reference):
    name = "hanging"

    def __init__(self, packed, limit):
        threading.Event().wait()


@pytest.mark.slow
def test_gives_up_on_a_backend_that_hangs():
    assert judge_apart(Hanging, CPU, [512], seconds=1) == (
        "hanging",
        False,
        None,
        "gave no result in 1 s",
        None,
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [("--backend linear --device cpu", "needs a CUDA device"), ("--device cuda:99", "finds no device")],
)
def test_what_cannot_run_exits_with_1(capsys, options, reason):
    assert main(["check", "--json", *options.split()]) == 1
    verdict = json.loads(capsys.readouterr().out)
    assert (verdict["ok"], verdict["error"]) == (False, None)
    assert reason in verdict["reason"]


@pytest.mark.parametrize("arguments", ["", "check --backend fast", "check --device gpu", "check --tp-size 3"])
def test_a_wrong_call_exits_with_2(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())


@pytest.mark.slow
def test_the_command_prints_one_object():
    command = [sys.executable, "-m", "sparkfleet_runtime.experts", "check", "--device", "cpu", "--json"]
    verdict = json.loads(subprocess.check_output(command))
    assert list(verdict) == ["backend", "ok", "error", "reason", "tuning"]
    assert (verdict["backend"], verdict["ok"], verdict["tuning"]) == ("reference", True, None)
    assert 0 < verdict["error"] < 1e-5
    assert verdict["reason"].startswith("reference is")
