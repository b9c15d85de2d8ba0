"""The step loop in process, on a virtual clock."""

import asyncio

import pytest

from oarlock.state.store import RunStore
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


def test_a_check_that_fails_while_the_loop_is_being_canceled_still_fails_the_job(tmp_path, monkeypatch):
    learner = SimulatedLearner(1, 1)
    learner.more_metrics = {"updates": 0, "skipped_updates": 1}
    job = SimulatedJob(tmp_path, job_settings(train={"max_skipped_steps": 1}), 9, learner=learner)
    commit = RunStore.commit

    async def slowly(*arguments):
        job.stop.set()
        await asyncio.sleep(5)
        return await commit(*arguments)

    monkeypatch.setattr(RunStore, "commit", slowly)
    with pytest.raises(OarlockError, match="not finite in 1 steps"):
        virtual_time.run(job.run())
