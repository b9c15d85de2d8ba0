"""Hangs, pre-emption and lack of memory, through the real command and services."""

import contextlib
import os
import signal

import psutil
import pytest

from tests.support.processes import wait_until
from tests.support.soundness import assert_records_sound, assert_sound

pytestmark = [pytest.mark.slow, pytest.mark.faults]


def test_a_collective_that_hangs_on_two_deepspeed_ranks_is_noticed_and_the_job_goes_on(real_job, tiny_model):
    job = real_job(tiny_model()).as_sft()
    second_step = job.faults.at("logged", "hold", step=2)
    command = job.start("learner.ranks=2", "learner.zero_stage=3", "train.steps=2", "timeouts.progress_s=15")
    second_step.wait()
    job.faults.at("backward", "hold", rank=1)  # It stays alive, and rank 0 waits for it in a gather.
    second_step.release()
    assert "being recovered. learner-0: No rank has made progress in step 2 for 15 s" in command.finish().stderr
    log = (job.output / "logs" / "learner-0.log").read_text()
    assert "Rank 0 has made no progress" in log and "deepspeed/runtime/zero" in log
    assert_records_sound(job, 2)


def test_sigterm_to_every_process_during_a_save_ends_in_that_one_checkpoint(job):
    saving = job.faults.at("saving", "hold", rank=0)
    command = job.start("learner.ranks=2", "checkpoint.every=2", "train.steps=9")
    saving.wait()
    for process in [*command.descendants(), psutil.Process(command.process.pid)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGTERM)
    wait_until(lambda: "taking a checkpoint" in (job.output / "logs" / "orchestrator.log").read_text())
    saving.release()
    command.finish(143)
    assert os.listdir(job.output / "checkpoints") == ["step-000002"] and len(job.journal("save")) == 2  # One a rank.
    assert "Replaying" not in job.run("learner.ranks=2", "train.steps=3").stderr
    assert_sound(job, 3)


def test_a_warning_in_a_step_that_outlasts_the_grace_leaves_the_step_before_saved(job):
    command = job.start("timeouts.stop_s=3", "train.steps=9", script={"step_s": 8})
    command.wait_for(lambda: len(job.journal("train")) == 2)
    command.process.terminate()
    assert "Step 2 would not end in time" in command.finish(143).stderr
    assert "Loading the checkpoint of step 1" in job.run().stderr
    assert_sound(job, 3)


def test_savings_reload_only_the_learner_and_outlive_the_orchestrator(job):
    job.faults.at("committed", "kill", step=2)
    fits_with = {"learner.gradient_checkpointing": True, "reference.offload": True}
    said = job.run("kl.coef=0.1", "learner.micro_batch_tokens=1", script={"fits_with": fits_with}).stderr
    assert "goes on with learner.gradient_checkpointing=true" in said and "goes on with reference.offload=true" in said
    assert (len(job.journal("load")), len(job.journal("engine"))) == (3, 1)
    assert_sound(job, 3)
