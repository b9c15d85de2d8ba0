"""Stopping and resuming, through the real command and services on fake engines."""

import os
import signal

import pytest
import yaml

from tests.support.jobs import REWARD, read_jsonl, write_jsonl
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow

# Ten rows in batches of four make three steps an epoch.
F25 = ("train.steps=null", "train.epochs=3", "train.warmup_steps=2", "train.schedule=cosine", "checkpoint.every=3")


def history(job, output):
    weights = (job.folder / output / "model" / "weights").read_bytes()
    return [(line["step"], line["lr"]) for line in job.metrics(output)], job.rows_by_step(output), weights


def stop_during(job, step, *overrides, how=signal.SIGINT):
    before = len(job.journal("train"))
    command = job.start(*overrides, "timeouts.stop_s=0.5", script={"hang_at": step})
    command.wait_for(lambda: step in [entry["step"] for entry in job.journal("train")[before:]])
    command.process.send_signal(how)
    wait_until(lambda: not command.descendants(), 120)


@pytest.mark.faults
def test_a_resumed_run_equals_an_unbroken_one(job):
    job.run(*F25, "output_dir=unbroken")
    (job.folder / "journal").unlink()
    stop_during(job, 2, *F25)  # Before any checkpoint.
    stop_during(job, 4, *F25, how=signal.SIGTERM)  # Exactly between epochs.
    stop_during(job, 6, *F25, how=signal.SIGKILL)  # In mid-epoch, two steps past a checkpoint.
    (job.output / "metrics.jsonl").write_text('{"step": 1}\n{"ste')  # It is derived, so damage is mended.
    job.run(*F25)

    assert history(job, "run") == history(job, "unbroken")
    assert len(job.metrics()) == 9 and len({line["lr"] for line in job.metrics()}) == 9
    assert [entry["step"] for entry in job.journal("train")] == [1, 2, 1, 2, 3, 4, 4, 5, 6, 4, 5, 6, 7, 8, 9]
    assert len(job.journal("generate")) == 30  # No logged batch was generated again.


@pytest.mark.faults
def test_g4_an_overlapped_run_resumes_with_the_same_rows(job):
    settings = (*F25, "rollout.max_staleness=2")
    job.run(*settings, "output_dir=unbroken")
    stop_during(job, 5, *settings)
    job.run(*settings)
    assert history(job, "run")[:2] == history(job, "unbroken")[:2]


@pytest.mark.faults
@pytest.mark.parametrize("first, then, stage", [(1, 2, 0), (2, 1, 2)])
def test_the_default_zero_stage_stays_that_of_the_checkpoints(job, first, then, stage):
    for steps, ranks in enumerate((first, then), start=1):
        job.run(f"train.steps={steps}", f"learner.ranks={ranks}")
        assert yaml.safe_load((job.output / "job.yaml").read_text())["learner"]["zero_stage"] == stage


@pytest.mark.faults
def test_changes_to_the_math_are_shown_and_refused_without_the_flag(job, tiny_model):
    stop_during(job, 3, "checkpoint.every=1")
    (job.folder / "reward.py").write_text(REWARD + "# edited")
    write_jsonl(job.folder / "train.jsonl", read_jsonl(job.folder / "train.jsonl")[:6])
    changes = ("train.steps=4", "loss.clip_low=0.1", "rollout.replicas=2")
    refusal = job.run(*changes, status=2).stderr.partition("error: ")[2]
    assert refusal.split("\n  ")[1:3] == ["loss.clip_low: 0.2 -> 0.1", "the training rows, or their tokens: changed"]
    assert "the reward's code or options: score@" in refusal and "replicas" not in refusal
    for change, message in [
        ("learner.zero_stage=3", "written with learner.zero_stage=0"),
        (f"model={tiny_model(tie_word_embeddings=False)}", "began from other weights"),
        ("train.steps=2", "has reached step 3"),
    ]:
        assert message in job.run(change, "--allow-changes", status=2).stderr

    assert "so epoch 1 starts again" not in job.run(*changes, "--allow-changes").stderr
    # The step that was already logged keeps the settings and the reward that it was logged with.
    assert [(entry["step"], entry["clip_low"]) for entry in job.journal("train")[-2:]] == [(3, 0.2), (4, 0.1)]
    versions = [line["reward_version"] for line in job.metrics()]
    assert versions[0] == versions[2] != versions[3]


@pytest.mark.faults
def test_mended_rows_keep_the_cursor_and_a_new_order_says_that_it_does_not(job):
    job.run("train.steps=1")
    job.run("train.steps=2", "data.system_prompt=Hi", "--allow-changes")
    assert len({row for rows in job.rows_by_step() for row in rows}) == 8
    assert "epoch 0 starts again" in job.run("train.steps=3", "seed=1", "--allow-changes").stderr


@pytest.mark.faults
def test_g8_a_damaged_checkpoint_gives_way_to_an_older_one_but_never_to_a_fresh_start(job):
    job.run("checkpoint.every=2", "train.steps=4", "output_dir=unbroken")
    job.run("checkpoint.every=2")
    (job.output / "checkpoints" / "step-000003" / "weights").write_bytes(bytes(32))
    assert "The one before it is used" in job.run("checkpoint.every=2", "train.steps=4").stderr
    assert history(job, "run") == history(job, "unbroken")
    for path in (job.output / "checkpoints").glob("*/weights"):
        path.unlink()
    assert "is damaged" in job.run("train.steps=5", status=1).stderr
    # The newest has not been given up, since it may only have been out of reach.
    (job.output / "checkpoints" / "step-000004" / "weights").write_bytes(history(job, "unbroken")[2])
    assert "Loading the checkpoint of step 4" in job.run("train.steps=5").stderr


@pytest.mark.faults
def test_g8_a_failed_save_keeps_the_last_checkpoint_and_a_damaged_log_is_named(job):
    settings = ("train.steps=5", "checkpoint.every=2", "checkpoint.keep=1")
    assert "No space left" in job.run(*settings, script={"full_disk_from": 4}, status=1).stderr
    assert os.listdir(job.output / "checkpoints") == ["step-000002"]

    logged = job.output / "state" / "batches" / "step-000003.parquet"
    logged.write_bytes(logged.read_bytes()[:-1])
    assert "batch of step 3 is missing or damaged" in job.run(*settings, status=1).stderr

    logged.write_bytes((job.output / "samples" / logged.name).read_bytes())
    for leftover in ("step-000004", ".step-000003.partial"):  # As a kill before the ledger's commit would leave.
        (job.output / "checkpoints" / leftover).mkdir()
    job.run(*settings)
    job.run(*settings, "output_dir=unbroken")
    assert history(job, "run") == history(job, "unbroken")
    assert os.listdir(job.output / "checkpoints") == ["step-000005"]
