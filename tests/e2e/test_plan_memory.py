"""The plan against the memory that real jobs take."""

import pytest

from benchmarks.plan_memory import JOBS, compare
from oarlock_common.process import devices

pytestmark = [
    pytest.mark.long,
    pytest.mark.alone,
    pytest.mark.skipif(devices.detect()[0].kind != "cpu", reason="It measures CPU jobs."),
]


@pytest.mark.parametrize("name", JOBS)
def test_the_plan_is_within_15_percent_of_the_peak(name, tmp_path):
    planned, measured = compare(name, tmp_path)
    assert sum(planned.values()) == pytest.approx(sum(measured.values()), rel=0.15)
