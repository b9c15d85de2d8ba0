"""Steps of 70 minutes under the default timeouts, in virtual time."""

import asyncio
import logging
import time

import pytest

from oarlock.orchestrator.jobs.forecast import calls_for_checkpoint
from oarlock_common.errors import OarlockError
from oarlock_common.tasks import in_background
from tests.support import virtual_time
from tests.support.jobs import read_jsonl
from tests.support.simulated import MINUTE, SimulatedJob, SimulatedLearner, SimulatedReplica, job_settings

GRACE_S = 600
NO_CHECKPOINTS = {"checkpoint": {"every": 0, "every_s": 0, "before_long_steps": False}}
NOT_BY_TIME = {"checkpoint": {"every_s": 0}}


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def run(folder, learner, steps, groups=0, replicas=(), **sections):
    named = {f"rollout_{index}": replica for index, replica in enumerate(replicas)}
    job = SimulatedJob(folder, job_settings(**sections), steps, groups, learner=learner, **named)
    assert virtual_time.run(job.run())
    assert job.audit().steps == steps
    return job


def pre_empt(folder, learner, when, then_s, learner_first_s=0, **sections):
    job = SimulatedJob(folder, job_settings(**sections), 9, learner=learner)
    took_s = virtual_time.run(job.pre_empted(when, then_s, learner_first_s))
    job.audit()
    return job, took_s


def resumed_steps(folder, steps):
    """Those that the next start trains or replays."""
    run(folder, learner := SimulatedLearner(step_minutes=1), steps)
    return learner.begun


@pytest.mark.parametrize("rollout", [{"max_staleness": 1}, {"take_turns": True}], ids=["overlapped", "colocated"])
def test_70_minutes_of_generation_and_70_of_training_lose_no_work(tmp_path, caplog, rollout):
    learner, replicas = SimulatedLearner(), [SimulatedReplica(), SimulatedReplica()]
    job = run(tmp_path, learner, 3, 512, replicas, rollout=rollout)
    assert warnings(caplog) == []
    assert (learner.begun, learner.saved, len(learner.loads)) == ([1, 2, 3], [1, 2, 3], 1)
    assert sum(replica.counts["begun"] for replica in replicas) == 3 * 512
    assert [replica.loads for replica in replicas] == [1, 1]
    first = read_jsonl(job.folder.metrics)[0]
    assert 68 * MINUTE < first["batch_seconds"] < 75 * MINUTE and first["learner_seconds"] >= 70 * MINUTE


def test_no_total_ends_a_load_a_step_a_save_or_an_export_of_hours(tmp_path, caplog):
    learner = SimulatedLearner(step_minutes=200, save_minutes=130, load_minutes=130)
    run(tmp_path, learner, 1)
    assert warnings(caplog) == [] and len(learner.loads) == 1


@pytest.mark.parametrize("key", ["step_s", "load_s", "save_s"])
def test_a_total_that_is_set_is_obeyed(tmp_path, key):
    with pytest.raises(OarlockError, match="no answer within 90 s"):
        run(tmp_path, SimulatedLearner(2, 2, 2), 1, timeouts={key: 90}, recovery={"attempts": 1})


def test_a_hung_collective_is_noticed_in_minutes_and_costs_only_its_step(tmp_path, caplog):
    learner, noticed = SimulatedLearner(), []
    learner.faults[2] = "hang"
    learner.fits = lambda settings, task: task != "loading" or not noticed.append(time.monotonic())
    run(tmp_path, learner, 2)
    assert 5 * MINUTE <= noticed[1] - learner.hung_at < 5.5 * MINUTE
    assert learner.begun == [1, 2, 2]
    [warning] = warnings(caplog)
    assert "No rank has made progress in step 2 for 300 s (timeouts.progress_s)" in warning


def test_short_steps_are_saved_every_half_hour(tmp_path):
    run(tmp_path, learner := SimulatedLearner(step_minutes=4, save_minutes=1), 18)
    assert learner.saved == [8, 16, 18]


def crashed_with_no_checkpoint(folder, steps, step_minutes=70):
    learner = SimulatedLearner(step_minutes)
    learner.faults[steps + 1] = "crash"
    with pytest.raises(OarlockError, match="rank 1 exited"):
        run(folder, learner, 9, recovery={"attempts": 1}, **NO_CHECKPOINTS)


@pytest.mark.parametrize("checkpoint", [{"every_s": 0}, {"before_long_steps": False}], ids=["by risk", "by time"])
def test_a_replay_takes_checkpoints_of_the_weights_that_it_gets(tmp_path, checkpoint):
    crashed_with_no_checkpoint(tmp_path, 4)
    learner = SimulatedLearner(rounding="another")
    learner.faults[3] = "crash"
    run(tmp_path, learner, 5, checkpoint=checkpoint | {"keep": 1})
    assert (learner.begun, learner.saved) == ([1, 2, 3, 3, 4, 5], [1, 2, 3, 4, 5])


def test_a_replays_checkpoint_does_not_prune_a_batch_whose_samples_are_unwritten(tmp_path):
    crashed_with_no_checkpoint(tmp_path, 1)
    (samples := tmp_path / "samples" / "step-000001.parquet").unlink()
    run(tmp_path, SimulatedLearner(), 2, checkpoint={"keep": 1})
    assert samples.exists()


@pytest.mark.parametrize("learner_first_s", [0, 1])
def test_a_warning_early_in_a_long_step_ends_at_once_with_the_last_step_saved(tmp_path, learner_first_s):
    learner = SimulatedLearner()
    job, took_s = pre_empt(tmp_path, learner, lambda: 3 in learner.begun, 20 * MINUTE, learner_first_s, **NOT_BY_TIME)
    assert (job.committed, job.checkpoints[-1], took_s) == (2, 2, learner_first_s)
    assert resumed_steps(tmp_path, 4) == [3, 4]


def test_a_warning_late_in_a_long_step_waits_for_it_and_saves_it(tmp_path):
    learner = SimulatedLearner()
    job, took_s = pre_empt(tmp_path, learner, lambda: 3 in learner.begun, 65 * MINUTE)
    assert (job.committed, job.checkpoints[-1]) == (3, 3) and took_s < GRACE_S
    assert learner.begun == [1, 2, 3] and resumed_steps(tmp_path, 4) == [4]


def test_a_step_that_would_end_in_time_but_for_its_save_is_not_waited_for(tmp_path):
    learner = SimulatedLearner(save_minutes=6)
    job, took_s = pre_empt(tmp_path, learner, lambda: 3 in learner.begun, 65 * MINUTE)
    assert (job.committed, job.checkpoints[-1], took_s) == (2, 2, 0)


def test_a_warning_during_a_save_lets_it_end_and_begins_no_step(tmp_path):
    learner = SimulatedLearner(save_minutes=8)
    job, took_s = pre_empt(tmp_path, learner, lambda: 2 in learner.begun, 71 * MINUTE)
    assert (job.checkpoints[-1], learner.begun) == (2, [1, 2]) and took_s <= 7 * MINUTE


def test_short_steps_are_saved_only_when_the_warning_comes(tmp_path):
    learner = SimulatedLearner(step_minutes=3)
    job, took_s = pre_empt(tmp_path, learner, lambda: 3 in learner.begun, 30)
    assert learner.saved == job.checkpoints == [3] and took_s < GRACE_S


@pytest.mark.parametrize("minutes, then_s, saved", [(70, 20 * MINUTE, 1), (70, 65 * MINUTE, 2), (3, 30, 2)])
def test_a_warning_during_a_replay_keeps_what_was_replayed(tmp_path, minutes, then_s, saved):
    crashed_with_no_checkpoint(tmp_path, 4, minutes)
    learner = SimulatedLearner(minutes, rounding="another")
    job, took_s = pre_empt(tmp_path, learner, lambda: 2 in learner.begun, then_s, **NOT_BY_TIME)
    assert (job.committed, job.checkpoints[-1]) == (4, saved) and took_s < GRACE_S
    assert resumed_steps(tmp_path, 5) == list(range(saved + 1, 6))


def test_a_warning_during_colocated_generation_does_not_wait_for_the_groups(tmp_path):
    learner, replica = SimulatedLearner(step_minutes=1), SimulatedReplica(tokens_a_second=500)
    settings = job_settings(rollout={"take_turns": True}, **NOT_BY_TIME)
    job = SimulatedJob(tmp_path, settings, 9, 16, learner=learner, rollout=replica)
    took_s = virtual_time.run(job.pre_empted(lambda: replica.counts["begun"] > 16, then_s=30))
    assert (job.checkpoints, took_s) == ([1], 2 * MINUTE)


def test_a_learner_that_alone_is_to_leave_finishes_a_long_step_and_hands_over(tmp_path):
    first, second = SimulatedLearner(), SimulatedLearner()
    job = SimulatedJob(tmp_path, job_settings(**NO_CHECKPOINTS), 3, learner_1=first)

    async def main():
        running = in_background(job.run())
        await asyncio.sleep(80 * MINUTE)
        job.registry.warn()
        job.registry.services["learner_2"] = second
        return await running

    assert virtual_time.run(main())
    assert (first.begun, second.begun) == ([1, 2], [3])


@pytest.mark.parametrize(
    "step_s, save_s, stop_s, saves",
    [
        (4200, 120, 600, True),
        (4200, 900, 600, True),
        (400, 120, 600, True),
        (300, 120, 600, False),
        (400, None, 600, True),
        (30, 900, 600, False),  # Saving would take nearly all the time.
        (4200, 120, 7200, False),
        (4200, 120, 0, False),
    ],
)
def test_a_checkpoint_comes_before_a_step_that_would_outlast_the_grace(step_s, save_s, stop_s, saves):
    assert calls_for_checkpoint(step_s, save_s, stop_s) == saves
