"""The learner dies, runs out of memory or is cut off. Real services on fake engines."""

import os
import shutil
import signal

import pytest

from tests.support.processes import wait_until
from tests.support.soundness import assert_sound

pytestmark = pytest.mark.slow


def trained_steps(job):
    return [entry["step"] for entry in job.journal("train")]


def test_g2_a_dead_learner_costs_no_generation(job):
    job.faults.at("training", "kill service", step=4)
    job.faults.at("training", "kill", step=5)
    command = job.run("train.steps=5", "checkpoint.every=2")
    assert "learner-0 was ended by signal 9" in command.stderr
    assert trained_steps(job) == [1, 2, 3, 4, 3, 4, 5, 5]
    assert len(job.journal("generate")) == 18 and len(job.journal("engine")) == 1
    assert_sound(job, 5)


@pytest.mark.faults
def test_a_learner_that_dies_while_idle_is_recovered_during_generation(job):
    sampling = job.faults.at("generating", "hold", version=1)
    command = job.start()
    sampling.wait()
    os.kill(job.journal("load")[0]["pid"], signal.SIGKILL)
    wait_until(lambda: trained_steps(job) == [1, 1])
    sampling.release()
    command.finish()
    assert_sound(job, 3)


@pytest.mark.faults
def test_a_lost_reply_to_step_costs_nothing(job, by_hand):
    relay = by_hand.relay()
    relay.replies_to_drop += ["Step", "Step", "Save"]
    by_hand.start("learner-0", via=relay)
    by_hand.start_all("rollout-0", "reward-0")
    assert "still holds step 1" in by_hand.orchestrator().finish().stderr
    assert trained_steps(job) == [1, 2, 3] and len(job.journal("load")) == 1 and not relay.replies_to_drop
    by_hand.stop_workers()
    assert_sound(job, 3)


@pytest.mark.faults
def test_a_replay_that_differs_is_recorded_and_only_its_end_is_synced(job):
    dies = job.faults.at("training", "hold", step=4)
    command = job.start("train.steps=6", "rollout.max_staleness=1", script={"generate_s": 0.3})
    pid = dies.wait()
    wait_until(lambda: len(job.journal("weights")) == 4)
    job.faults.at("training", "nudge", step=2)
    os.kill(pid, signal.SIGKILL)
    assert command.finish().stderr.count("Its weights differ in rounding") == 2
    assert_sound(job, 6, same_weights=False)
    assert len(job.journal("generate")) == 20
    assert len(job.journal("weights")) in (6, 7)  # Versions 0 to 5, and 6 unless the job ended first.


@pytest.mark.faults
def test_a_lost_batch_stops_the_job_and_names_the_step(job):
    dies = job.faults.at("training", "hold", step=3)
    command = job.start()
    pid = dies.wait()
    (job.output / "state" / "batches" / "step-000002.parquet").unlink()
    os.kill(pid, signal.SIGKILL)
    assert "The logged batch of step 2 is missing" in command.finish(1).stderr


@pytest.mark.faults
def test_g2_a_replay_refuses_a_starting_model_that_has_been_replaced(job, tiny_model):
    model, dies = shutil.copytree(tiny_model(), job.folder / "model"), job.faults.at("training", "hold", step=2)
    command = job.start(f"model={model}")
    pid = dies.wait()
    shutil.copy(tiny_model(tie_word_embeddings=False) / "model.safetensors", model)
    os.kill(pid, signal.SIGKILL)
    assert "does not find the weights that the job began from" in command.finish(2).stderr


@pytest.mark.faults
def test_g10_a_learner_that_dies_in_every_weight_sync_fails_the_job(job):
    for _ in range(3):
        job.faults.at("bucket_sent", "kill")
    settings = ("recovery.attempts=1", "rollout.shared_memory=false")
    several_buckets = {"ballast": 20 << 20}  # A single one may still arrive after the kill.
    assert "failed 3 time(s) in weight syncs or waits" in job.run(*settings, status=1, script=several_buckets).stderr


@pytest.mark.faults
def test_a_replay_skips_an_update_whose_nan_does_not_come_again(job):
    job.faults.at("training", "nan", step=2)
    job.faults.at("training", "kill", step=3)
    assert "differ in rounding" not in job.run().stderr and trained_steps(job) == [1, 2, 3, 1, 2, 3]
    assert [line["skipped_updates"] for line in job.metrics()] == [0, 1, 0]


@pytest.mark.faults
def test_a_frozen_rank_is_noticed_and_replaced_with_its_rank_group(job):
    frozen = job.faults.at("training", "stop", step=2)
    command = job.run("learner.ranks=2", "timeouts.stall_s=4")
    assert "has been frozen for 4 s" in command.stderr and frozen.fired()
    assert len(job.journal("load")) == 4
    assert_sound(job, 3)


@pytest.mark.faults
def test_the_supervisor_replaces_a_frozen_service(job):
    held = job.faults.at("training", "hold", step=2)
    command = job.start("timeouts.lease_s=3")
    held.wait()
    os.kill(job.pid("learner-0"), signal.SIGSTOP)
    held.release()
    assert "learner-0 has stopped answering, and is killed" in command.finish().stderr
    assert_sound(job, 3)


@pytest.mark.faults
def test_out_of_memory_halves_the_micro_batches_and_a_restart_remembers(job):
    job.faults.at("committed", "kill", step=2)
    command = job.run(script={"memory_tokens": 150})
    sizes = [line["micro_batch_tokens"] for line in job.metrics()]
    assert len(set(sizes)) == 1 and 75 <= sizes[0] <= 150
    assert f"micro-batches of {sizes[0]} tokens" in command.stderr and trained_steps(job)[-3:] == [1, 2, 3]
    assert_sound(job, 3)


@pytest.mark.faults
def test_out_of_memory_on_one_sequence_fails_with_advice(job):
    command = job.run("recovery.attempts=1", script={"memory_tokens": 1}, status=1)
    assert "out of memory" in command.stderr and "Smaller micro-batches cannot help" in command.stderr


@pytest.mark.faults
def test_a_learner_that_was_replaced_can_overwrite_nothing_and_gives_up(job, by_hand):
    relay = by_hand.relay()
    by_hand.start("learner-old", via=relay)
    by_hand.start_all("rollout-0", "reward-0")
    job.faults.at("training", "nudge", step=2)  # So that its checkpoint would be a wrong one.
    saving, late = job.faults.at("saving", "hold"), job.faults.at("training", "hold", step=4)
    publish = relay.hold("Publish")
    settings = ("train.steps=5", "checkpoint.every=2", "checkpoint.keep=9", "rollout.shared_memory=false")
    orchestrator = by_hand.orchestrator(*settings, "timeouts.lease_s=2", "timeouts.stall_s=4")
    publish.wait()
    saving.wait()
    relay.cut = True
    by_hand.start("learner-new")
    late.wait()
    good = (job.output / "checkpoints" / "step-000002" / "weights").read_bytes()
    pushes = len(job.journal("weights"))

    saving.release()
    publish.deliver()
    wait_until(lambda: list((job.output / "checkpoints").glob(".step-000002.*/checkpoint.json")))
    relay.cut = False
    wait_until(lambda: (job.service("learner-old") or {}).get("state") == "idle")
    assert len(job.journal("weights")) <= pushes + 1  # Version 3 may have been on its way.
    late.release()
    orchestrator.finish()
    assert (job.output / "checkpoints" / "step-000002" / "weights").read_bytes() == good
    by_hand.stop_workers()
    assert_sound(job, 5)


@pytest.mark.faults
def test_a_learner_that_gets_sigterm_saves_and_hands_over(job, by_hand):
    first, *_ = by_hand.start_all("learner-0", "rollout-0", "reward-0")
    training = job.faults.at("training", "hold", step=2)
    orchestrator = by_hand.orchestrator("train.steps=4")
    training.wait()
    first.process.terminate()
    wait_until(lambda: job.service("learner-0")["state"] == "draining")
    training.release()
    first.finish()
    by_hand.start("learner-1")
    assert "Loading the checkpoint of step 2" in orchestrator.finish().stderr
    assert trained_steps(job) == [1, 2, 3, 4]
    by_hand.stop_workers()
    assert_sound(job, 4)


@pytest.mark.faults
def test_a_learner_that_dies_passes_over_a_damaged_checkpoint(job):
    dies = job.faults.at("training", "hold", step=5)
    command = job.start("train.steps=6", "checkpoint.every=2")
    pid = dies.wait()
    (job.output / "checkpoints" / "step-000004" / "weights").write_bytes(bytes(32))
    os.kill(pid, signal.SIGKILL)
    assert "is damaged" in command.finish().stderr and trained_steps(job)[5:] == [3, 4, 5, 6]
    assert_sound(job, 6)
