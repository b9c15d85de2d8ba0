"""Jobs that go wrong or are stopped, through the real command and services on fake engines."""

import os
import signal

import pytest

from tests.support.processes import wait_until


@pytest.mark.slow
@pytest.mark.parametrize(
    "victim, how, status",
    [
        ("launcher", signal.SIGINT, 130),
        ("launcher", signal.SIGTERM, 143),
        ("launcher", signal.SIGKILL, -9),
        ("orchestrator", signal.SIGTERM, 143),
    ],
)
def test_no_process_is_left(job, victim, how, status):
    # A worker that ignores SIGTERM, with a child of its own that does too.
    stubborn = "import signal, subprocess\nsignal.signal(15, signal.SIG_IGN)\nsubprocess.Popen(['sleep', '999'])\n"
    (job.folder / "reward.py").write_text(stubborn + "def score(): return 1")
    command = job.start("learner.ranks=2", "timeouts.stop_s=0.5", script={"hang_at": 2})
    command.wait_for(lambda: any(entry["step"] == 2 for entry in job.journal("train")))
    assert "sleep" in [process.name() for process in command.descendants()]
    pids = {service["role"]: service["pid"] for service in job.status()["services"]}
    os.kill(pids.get(victim, command.process.pid), how)
    command.finish(status)
    wait_until(lambda: not command.descendants(), 120)
    assert len(job.metrics()) == 1


@pytest.mark.slow
def test_g10_a_step_that_hangs_meets_its_deadline(job):
    command = job.run("timeouts.step_s=1", "recovery.attempts=2", script={"hang_at": 1}, status=1)
    assert "failed 2 time(s) in step 1. learner-0: no answer within 1 s" in command.stderr
    assert len(job.journal("load")) == 2


@pytest.mark.slow
def test_repeated_non_finite_steps_stop_the_run_with_a_reason(job):
    assert "not finite in 3 steps in a row" in job.run("train.steps=9", script={"nan_from": 2}, status=1).stderr
    assert [(line["grad_norm"], line["skipped_updates"]) for line in job.metrics()] == [(1, 0), *[(None, 1)] * 3]


@pytest.mark.slow
def test_a_replica_that_ignores_a_weight_sync_gets_no_work(job):
    assert (
        "disagrees with the learner" in job.run("recovery.attempts=1", script={"ignore_pushes": True}, status=1).stderr
    )
    assert len(job.metrics()) == 1 and len(job.journal("generate")) == 4


@pytest.mark.slow
def test_a_dead_replicas_work_goes_to_the_other(job):
    command = job.run("rollout.replicas=2", script={"one_replica_dies_at_call": 3})
    assert "gets no more work; 1 replica(s) remain" in command.stderr
    assert [len(job.samples(step)) for step in (1, 2, 3)] == [16, 16, 8]
    assert sorted(row for rows in job.rows_by_step() for row in rows) == list(range(10))


@pytest.mark.slow
def test_an_unscorable_row_alone_in_an_epochs_last_batch_does_not_stop_the_job(job):
    (job.folder / "reward.py").write_text("def score(answer): return None if answer == '10' else 1")
    job.run("data.limit=9", "data.shuffle=false", "reward.patience_s=0")
    assert [line["reward"] for line in job.metrics()] == [1, 1, None]


@pytest.mark.slow
@pytest.mark.faults
def test_g7_a_reward_outage_holds_the_batch_and_a_few_failures_are_unscored(job):
    (job.folder / "reward.py").write_text(
        "import os\n"
        "def score(completion, answer):\n"
        "    assert os.path.exists('up'), 'the judge is down'\n"
        "    return None if answer == '2' else len(completion)\n"
    )
    assert "the judge is down" in job.run("reward.patience_s=0", status=1).stderr
    assert job.metrics() == []

    command = job.start("train.steps=1", "data.shuffle=false", "reward.patience_s=600")
    command.wait_for(lambda: (report := job.status()) and "the judge is down" in str(report["jobs"]))
    (job.folder / "up").touch()
    command.finish()
    assert job.metrics()[0]["no_verdict"] == 0.25
    failed = [(s["row"], s["advantage"], s["reward_error"]) for s in job.samples(1) if s["reward"] is None]
    assert failed == [(0, 0, "score returned None")] * 4
