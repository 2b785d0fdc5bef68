"""Seeded schedules. `python -m tests.simulation` runs far more."""

import os
import subprocess
import sys

import pytest

from tests.sandbox.lab import PROJECT
from tests.simulation.schedule import TESTED_SEEDS, simulate

BATCH = 50


@pytest.mark.slow
@pytest.mark.parametrize("first", TESTED_SEEDS[::BATCH])
def test_no_schedule_breaks_an_invariant(first):
    for seed in TESTED_SEEDS[first : first + BATCH]:
        outcome = simulate(seed)
        assert not outcome.violation, outcome.describe()


@pytest.mark.slow
def test_a_seed_replays_exactly_in_another_process():
    simulate(6)  # What ran before must play no part.
    seed = next(seed for seed in range(7, 99) if "fault: " in "".join(simulate(seed).lines))
    lines = simulate(seed).lines
    command = [sys.executable, "-m", "tests.simulation", "--seed", str(seed)]
    env = os.environ | {"PYTHONHASHSEED": "1"}
    replay = subprocess.run(command, cwd=PROJECT, env=env, capture_output=True, text=True, check=True)
    assert replay.stdout == "\n".join([*lines, f"Seed {seed} is clean.\n"])
