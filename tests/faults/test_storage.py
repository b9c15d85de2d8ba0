"""Full disks, retention, timed checkpoints and forks. Real services on fake engines."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.soak import growth, soak
from tests.support.processes import wait_until
from tests.support.soundness import assert_sound

pytestmark = pytest.mark.slow


@pytest.mark.faults
def test_a_full_disk_is_named_and_loses_nothing(job):
    settings = ("train.steps=6", "checkpoint.every=2", "checkpoint.keep=1", "recovery.attempts=1")
    for point, action, step, place in [
        ("writing_batch", "no space", 3, "state/batches/step-000003.parquet: No space left"),
        ("committing", "database full", 3, "state cannot be used: database or disk is full"),
        ("saving", "no space", None, "checkpoints/step-000004"),
    ]:
        job.faults.at(point, action, **({"step": step} if step else {}))
        message = job.run(*settings, status=1).stderr.partition("error: ")[2]
        assert f"{job.output}/{place}" in message and ("No space left" in message or "disk is full" in message)
        assert os.listdir(job.output / "checkpoints") == ["step-000002"]
        assert point != "writing_batch" or len(job.journal("train")) == 2  # Nothing is sent unlogged.
    job.run(*settings)
    assert_sound(job, 6)


def test_a_job_pauses_before_a_small_disk_fills_and_goes_on_when_there_is_room(job, processes):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    job.output.mkdir()
    held = job.faults.at("training", "hold", step=2)
    mounted = 'mount -t tmpfs -o size=20m tmpfs run && "$@" && cp -r run copied'
    command = job.start("storage.min_free_gb=0.01", wrapper=("unshare", "-m", "sh", "-c", mounted, "sh"))
    inside = job.cluster = Path(f"/proc/{held.wait()}/root{job.output}")
    (inside / "filler").write_bytes(bytes(12_000_000))
    held.release()
    wait_until(lambda: "disk space" in job.waiting_for())
    assert job.status()["jobs"][0]["state"] == "paused" and f"Paused: {job.output} has 0.00" in command.stderr
    assert len(job.journal("train")) == 2
    (inside / "filler").unlink()
    command.finish()
    assert_sound(job, 3, "copied")


def test_samples_logs_and_the_batch_log_stay_within_their_limits(job):
    (job.folder / "reward.py").write_text("def score(completion):\n    print('x' * 200)\n    return len(completion)")
    limits = ("storage.samples_gb=3e-5", "storage.batch_log_gb=5e-5", "storage.log_mb=0.001", "checkpoint.every=0")
    late = job.faults.at("training", "hold", step=30)
    command = job.start("train.steps=30", *limits)
    late.wait()
    assert sum(path.stat().st_size for path in (job.output / "state" / "batches").iterdir()) < 2 * 5e4
    wait_until(lambda: (job.output / "logs" / "reward-0.log").stat().st_size <= 1000)
    late.release()
    command.finish()
    kept = sorted((job.output / "samples").iterdir())
    assert kept[-1].name == "step-000030.parquet" and 2e4 < sum(path.stat().st_size for path in kept) <= 3e4
    assert all((job.output / "logs" / f"{name}.log.1").exists() for name in ("orchestrator", "reward-0"))
    assert (job.output / "logs" / "orchestrator.log").stat().st_size <= 1000
    assert "No breach in 30 step(s)" in job.command("audit", "run").finish().stdout


@pytest.mark.faults
def test_checkpoints_are_taken_by_time(job):
    job.as_sft().run("checkpoint.every=0", "checkpoint.every_s=0.1", "checkpoint.keep=9", script={"step_s": 0.2})
    assert sorted(os.listdir(job.output / "checkpoints")) == ["step-000001", "step-000002", "step-000003"]


@pytest.mark.faults
def test_a_fork_goes_on_from_an_earlier_checkpoint_and_leaves_its_source_alone(job):
    job.run("train.steps=5", "checkpoint.every=2", "checkpoint.keep=9")
    source = {path: path.read_bytes() for path in job.output.rglob("*") if path.is_file()}
    assert "It has those of steps 2, 4, 5" in job.command("fork", "run", "fork", "--step", 3).finish(2).stderr
    assert "already exists" in job.command("fork", "run", "run").finish(2).stderr
    assert job.command("fork", "run", "fork", "--step", 2).finish().stdout == "fork/job.yaml\n"
    assert job.metrics("fork") == job.metrics()[:2]
    job.command("run", "fork/job.yaml", "train.lr=0.5", "checkpoint.keep=1", "--allow-changes").finish()

    assert [line["lr"] for line in job.metrics("fork")] == [1e-6, 1e-6, 0.5, 0.5, 0.5]
    assert job.rows_by_step("fork") == job.rows_by_step()
    assert source == {path: path.read_bytes() for path in job.output.rglob("*") if path.is_file()}
    assert_sound(job, 5, "fork")


@pytest.mark.faults
def test_nothing_grows_through_saves_timeouts_and_cancelled_requests(job):
    assert growth(soak(job, 2500, fake=True)) == []
    assert sum(line["dropped_rows"] for line in job.metrics()) == 5
    assert sum(line["no_verdict"] > 0 for line in job.metrics()) >= 5


@pytest.mark.faults
def test_a_job_that_waits_for_disk_space_stops_when_asked(job):
    (job.folder / "run").mkdir()
    (job.output / ".my_model.yaml").touch()
    job.run("train.steps=1")
    command = job.start("storage.min_free_gb=1e9", "timeouts.stop_s=1e6")
    command.wait_for(lambda: "disk space" in job.waiting_for())
    command.process.terminate()
    assert "Stopped after step 1" in command.finish(143).stderr and (job.output / ".my_model.yaml").exists()
