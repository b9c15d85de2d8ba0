"""Real vLLM and DeepSpeed stop cleanly, however the run ends, and go on from where they were."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.support.jobs import REWARD
from tests.support.processes import wait_until

pytestmark = [pytest.mark.faults, pytest.mark.alone]

SETTINGS = (
    *("train.steps=null", "train.epochs=3", "train.lr=0.003", "train.warmup_steps=2", "train.schedule=linear"),
    *("checkpoint.every=3", "kl.coef=0.05", "reward.patience_s=0", "reward.timeout_s=900"),
    # vLLM's rounding depends on which requests share a batch, and would reach the loss through these weights.
    "loss.importance=none",
)
# Holds the run once it has committed the step that a file names, or fails it there.
HOLDING_REWARD = (
    REWARD
    + """
import os, pathlib, time

def hold(completion):
    order = pathlib.Path("order")
    if order.exists():
        step, action = order.read_text().split()
        if len(pathlib.Path("run/metrics.jsonl").read_text().splitlines()) == int(step):
            assert action == "wait", "told to fail"
            pathlib.Path("held").touch()
            time.sleep(900)
    return score(completion)
"""
)


def test_five_endings_leave_nothing_and_add_up_to_an_unbroken_run(real_job, tiny_model):
    job, settings = real_job(tiny_model()), (*SETTINGS, "reward.use=reward.py:hold")
    (job.folder / "reward.py").write_text(HOLDING_REWARD)
    shared_memory = set(os.listdir("/dev/shm"))
    job.run(*settings, "output_dir=unbroken")

    (job.folder / "order").write_text("1 fail")
    assert "told to fail" in job.run(*settings, status=1).stderr
    for step, how, status in [(3, signal.SIGINT, 130), (5, signal.SIGTERM, 143), (7, signal.SIGKILL, -9)]:
        (job.folder / "order").write_text(f"{step} wait")
        command = job.start(*settings)
        command.wait_for((job.folder / "held").exists)
        assert any("VLLM" in process.name() for process in command.descendants())
        os.killpg(command.process.pid, how)  # As a terminal sends Ctrl-C: to the launcher's whole group.
        command.finish(status)
        wait_until(lambda command=command: not command.descendants(), 120 if how == signal.SIGKILL else 0)
        assert len(job.metrics()) == step
        (job.folder / "held").unlink()
        left = set(os.listdir("/dev/shm")) - shared_memory
        if how == signal.SIGKILL:  # Python's tracker of named semaphores is killed with the replica.
            shared_memory |= {name for name in left if name.startswith("sem.mp-")}
        assert left <= shared_memory
    (job.folder / "order").unlink()
    last = job.run(*settings)

    # The killed launcher's services get a few seconds, so step 7 may have been saved or may be replayed.
    assert "Steps 8 to 9" in last.stderr and "differ in rounding" not in last.stderr
    assert [(m["step"], m["lr"]) for m in job.metrics()] == [(m["step"], m["lr"]) for m in job.metrics("unbroken")]
    assert job.rows_by_step() == job.rows_by_step("unbroken") and len(job.metrics()) == 9
    resumed, unbroken = (load_file(job.folder / run / "model" / "model.safetensors") for run in ("run", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
    assert set(os.listdir("/dev/shm")) <= shared_memory
