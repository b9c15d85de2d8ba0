"""Drawn schedules keep the guarantees, and a seed always gives the same history."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.run import simulate
from tests.simulation.schedule import ACTIONS, draw

SEEDS = range(250)


@pytest.mark.slow
def test_g1_to_g8_hold_under_every_kind_of_fault():
    struck = {fault.action for seed in SEEDS for fault in simulate(draw(seed)).of("fault")}
    assert struck == set(ACTIONS)


@pytest.mark.parametrize("seed", range(8))
def test_a_seed_gives_the_same_history_again(seed):
    assert simulate(draw(seed)).lines() == simulate(draw(seed)).lines()


def test_the_replay_command_gives_the_same_history_in_another_process():
    seed = max(SEEDS, key=lambda seed: len(draw(seed).faults))
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.simulation", "--seed", str(seed)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        text=True,
    )
    assert [line for line in printed.splitlines() if line.lstrip()[:1].isdigit()] == simulate(draw(seed)).lines()
