"""The step loop in process, on a virtual clock."""

import pytest

from oarlock_common.errors import OarlockError
from tests.support import virtual_time
from tests.support.simulated import SimulatedJob, SimulatedLearner, job_settings


def test_a_critic_that_skips_every_update_stops_the_job(tmp_path):
    learner = SimulatedLearner(1, 1)
    learner.more_metrics = {"critic_updates": 0, "critic_skipped_updates": 1, "skipped_update/-1": 1}
    job = SimulatedJob(tmp_path, job_settings(), 9, learner=learner)
    with pytest.raises(OarlockError, match=r"critic's gradient was not finite in 3 steps in a row.*critic\.lr"):
        virtual_time.run(job.run())
    assert job.committed == 3
