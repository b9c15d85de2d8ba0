"""The orchestrator dies, freezes or has a rival. Real services on fake engines."""

import glob
import os
import signal
import time
from collections import Counter

import pytest

from oarlock_common.serving.network import free_port
from tests.support.by_hand import kill
from tests.support.jobs import read_jsonl, write_jsonl
from tests.support.processes import wait_until
from tests.support.soundness import assert_sound

pytestmark = pytest.mark.slow


def times_generated(job):
    return Counter(seed for call in job.journal("generate") for seed in call["seeds"])


@pytest.mark.faults
def test_a_step_is_applied_once_wherever_the_orchestrator_dies(job):
    for step, point in enumerate(["writing_batch", "logged", "trained", "committed"], start=2):
        job.faults.at(point, "kill", step=step)
    command = job.run("train.steps=6", "checkpoint.every=2")
    assert command.stderr.count("The orchestrator was ended by signal 9") == 4
    assert_sound(job, 6)
    assert [entry["step"] for entry in job.journal("train")] == [1, 2, 3, 4, 5, 6]
    assert len(job.journal("load")) == len(job.journal("engine")) == 1  # No model was loaded again.
    assert set(times_generated(job).values()) == {1}


@pytest.mark.faults
def test_a_death_around_a_checkpoint_leaves_the_last_good_one(job):
    job.faults.at("renamed", "kill", name="step-000004")
    job.faults.at("pruning", "kill")
    job.run("train.steps=6", "checkpoint.every=2", "checkpoint.keep=1")
    assert_sound(job, 6)
    assert os.listdir(job.output / "checkpoints") == ["step-000006"]


@pytest.mark.faults
def test_g10_a_job_that_keeps_killing_the_orchestrator_fails(job):
    for _ in range(3):
        job.faults.at("logged", "kill", step=2)
    assert "The orchestrator died 3 times" in job.run("recovery.attempts=2", status=1).stderr
    job.run()
    assert_sound(job, 3)


@pytest.mark.faults
def test_a_restart_keeps_the_reward_that_the_job_began_with(job):
    held = job.faults.at("logged", "hold", step=2)
    command = job.start()
    pid = held.wait()
    (job.folder / "reward.py").write_text("this is not Python")
    os.kill(pid, signal.SIGKILL)
    command.finish()
    assert_sound(job, 3)


@pytest.mark.faults
def test_a_second_orchestrator_names_the_owner_and_writes_nothing(job):
    held = job.faults.at("logged", "hold", step=2)
    first = job.start()
    owner = held.wait()
    records = {path: path.read_bytes() for path in (job.output / "state").rglob("*") if path.is_file()}
    for how in (0, signal.SIGSTOP):
        os.kill(owner, how)
        for command in (("run", "job.yaml"), ("service", "orchestrator", "job.yaml")):
            assert f"already running in {job.output} (process {owner})" in job.command(*command).finish(2).stderr
    assert records == {path: path.read_bytes() for path in records}
    os.kill(owner, signal.SIGCONT)
    held.release()
    first.finish()
    assert_sound(job, 3)


@pytest.mark.faults
def test_restarted_services_refuse_old_calls_before_and_after_they_register(job, by_hand):
    relays = {name: by_hand.relay() for name in ("learner-0", "rollout-0")}
    ports = {name: free_port() for name in relays}

    def start_workers():
        return [by_hand.start(name, "--port", ports[name], via=relay) for name, relay in relays.items()]

    settings = ("checkpoint.every=1", "train.steps=4", "rollout.shared_memory=false")
    by_hand.start("reward-0")
    workers, held = start_workers(), []
    for name, method in [("learner-0", m) for m in ("Load", "Publish", "Step", "Save")] + [("rollout-0", "Generate")]:
        held.append(relays[name].hold(method))
        orchestrator = by_hand.orchestrator(*settings, "recovery.attempts=9")
        held[-1].wait()
        kill(orchestrator)
    for relay in relays.values():
        relay.cut = True
    for worker in workers:
        kill(worker)
    gate = job.faults.at("training", "hold", step=3)
    orchestrator = by_hand.orchestrator(*settings)
    start_workers()
    before = len(job.journal("train")), len(job.journal("load"))
    assert all("takes no work until it has registered" in call.deliver() for call in held)
    assert (len(job.journal("train")), len(job.journal("load"))) == before

    for relay in relays.values():
        relay.cut = False
    gate.wait()
    assert all("from an older term" in call.deliver() for call in held if call.method != "Load")
    assert "from an older term" in held[0].deliver()
    gate.release()
    orchestrator.finish()
    by_hand.stop_workers()
    assert_sound(job, 4)


@pytest.mark.faults
def test_only_the_unfinished_group_is_sampled_again_and_duplicate_rows_each_count(job):
    rows = read_jsonl(job.folder / "train.jsonl")[:4] * 2
    write_jsonl(job.folder / "train.jsonl", [*rows, {"prompt": "long " * 30, "answer": "1"}, rows[0]])
    # The long prompt is in step 3, the epoch's last. Meanwhile step 2 commits, and the next epoch is being sampled.
    dies = job.faults.at("group_stored", "kill", step=4, row=3)
    script = {"odd_prompts_over": 80, "odd_prompt_s": 4}
    job.run("train.steps=5", "data.shuffle=false", "rollout.max_staleness=2", script=script)
    assert dies.fired() and assert_sound(job, 5).rows == 18
    assert job.rows_by_step() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [0, 1, 2, 3], [4, 5, 6, 7]]
    assert {sample["epoch"] for sample in job.samples(3)} == {0}
    times = times_generated(job)
    assert {times[s["seed"]] for s in job.samples(3) if s["row"] == 8} == {2}
    stored = [
        *job.samples(1),
        *job.samples(2),
        *(s for n in (3, 4) for s in job.samples(n) if (n, s["row"]) in [(3, 9), (4, 3)]),
    ]
    assert {times[sample["seed"]] for sample in stored} == {1}


@pytest.mark.faults
def test_a_frozen_orchestrator_expires_no_lease(job):
    frozen = job.faults.at("trained", "stop", step=2)
    command = job.start("timeouts.lease_s=2")
    pid = frozen.wait()
    time.sleep(3 * 2)
    os.kill(pid, signal.SIGCONT)
    assert "warning" not in command.finish().stderr
    assert len(job.journal("load")) == len(job.journal("engine")) == 1
    assert_sound(job, 3)


@pytest.mark.faults
def test_a_supervisor_replaces_an_orchestrator_that_stays_frozen(job):
    job.faults.at("trained", "stop", step=2)
    assert "The orchestrator has stopped answering" in job.run("timeouts.lease_s=1.5").stderr
    assert_sound(job, 3)


@pytest.mark.faults
def test_jumps_of_a_wall_clock_change_nothing(job, by_hand):
    library = next(iter(glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")), None)
    if not library:
        pytest.skip("needs Debian's libfaketime")
    names = ["orchestrator", "learner-0", "rollout-0", "reward-0"]

    def clock(name):
        (job.folder / f"{name}.clock").write_text("+0")
        moved = {"FAKETIME_TIMESTAMP_FILE": str(job.folder / f"{name}.clock"), "FAKETIME_NO_CACHE": "1"}
        return {
            "LD_PRELOAD": library,
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            **moved,
        }

    jumps = [(name, offset) for name in names for offset in ("+1d", "+0")]
    gates = [job.faults.at("training", "hold", step=step) for step in range(1, len(jumps) + 1)]
    settings = ("train.steps=9", "timeouts.lease_s=3", "checkpoint.every=2", "checkpoint.every_s=3600")
    orchestrator = by_hand.orchestrator(*settings, env=clock("orchestrator"))
    for name in names[1:]:
        by_hand.start(name, env=clock(name))
    for gate, (name, offset) in zip(gates, jumps, strict=True):
        gate.wait()
        (job.folder / "next.clock").write_text(offset)
        (job.folder / "next.clock").replace(job.folder / f"{name}.clock")
        time.sleep(1.5)  # Long enough for a renewal.
        gate.release()
    assert "warning" not in orchestrator.finish().stderr
    assert len({line[:10] for line in (job.output / "logs" / "orchestrator.log").read_text().splitlines()}) > 1
    assert sorted(os.listdir(job.output / "checkpoints")) == ["step-000008", "step-000009"]
    assert len(job.journal("load")) == 1 and max(line["seconds"] for line in job.metrics()) < 3600
    by_hand.stop_workers()
    assert_sound(job, 9)


@pytest.mark.faults
def test_sigterm_finishes_the_step_and_saves_a_checkpoint(job):
    training = job.faults.at("training", "hold", step=3)
    command = job.start("train.steps=5")
    training.wait()
    command.process.terminate()
    wait_until(lambda: "taking a checkpoint" in command.stderr)
    training.release()
    assert "Stopped after step 3" in command.finish(143).stderr and not command.descendants()
    assert os.listdir(job.output / "checkpoints") == ["step-000003"]
    assert "Replaying" not in job.run("train.steps=5").stderr
    assert_sound(job, 5)
