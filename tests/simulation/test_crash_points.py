"""The orchestrator is killed at each of its fault points in turn, and the job goes on from the run folder."""

import re
from pathlib import Path

import pytest

import oarlock
from tests.simulation.run import simulate
from tests.simulation.schedule import FAULT_POINTS, Fault, Schedule

SWAP_AND_ROLLBACK = Fault("swap", "Step", 1, "second"), Fault("rollback", "committed", 2)


def test_every_fault_point_in_the_source_is_simulated():
    source = "".join(path.read_text() for path in Path(oarlock.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'fault_point\(\s*"(\w+)"', source)) == set(FAULT_POINTS)


@pytest.mark.parametrize("point", FAULT_POINTS)
def test_g1_to_g8_hold_after_a_crash_at_each_pass_of(point):
    passes = len(simulate(Schedule(0, SWAP_AND_ROLLBACK)).of(point))
    assert passes
    for nth in range(1, passes + 1):
        history = simulate(Schedule(0, (*SWAP_AND_ROLLBACK, Fault("crash", point, nth))))
        assert [event.finished for event in history.of("exited")] == [False, True]
        [crash] = [event for event in history.of("fault") if event.action == "crash"]
        assert crash.who not in {event.who for event in history.events[crash.index + 1 :]}
