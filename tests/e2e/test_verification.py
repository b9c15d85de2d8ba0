"""In bf16 on real vLLM and DeepSpeed, a faulty weight sync fails the job by name, and a sound one never does."""

import statistics

import pytest

from oarlock.records.run_folder import RunFolder, open_ledger
from oarlock.tools.audit.records import read_records
from tests.support.soundness import assert_records_sound

pytestmark = pytest.mark.slow

FAULTY = {"OARLOCK_ROLLOUT_ENGINE": "tests.support.faulty_engine:FaultyEngine"}
O_PROJ = "model.layers.1.self_attn.o_proj"


# The rate is the usual one, so a step moves no log-probability by more than rounding does.
@pytest.mark.parametrize(
    "fault, more, named",
    [
        ("load nothing", ["recovery.attempts=1"], "differs from the learner's in vLLM's"),
        # A new engine's first sync is sound, so each restart is let in, and must still count against the replica.
        (f"zero {O_PROJ}", ["train.steps=9"], f"{O_PROJ}.weight differs"),
        ("send no adapter", ["lora.rank=4", "train.steps=9"], "does not apply it"),
    ],
)
@pytest.mark.long
def test_g6_a_faulty_sync_fails_the_job_by_name(real_job, tiny_model, fault, more, named):
    job = real_job(tiny_model())
    command = job.run("learner.dtype=bf16", "train.lr=1e-6", *more, env=FAULTY | {"STANDING_FAULT": fault}, status=1)
    error = command.stderr.rpartition("error: ")[2]
    print(error)
    assert "keep failing verification" in error and named in error
    assert not (job.output / "model").exists()
    assert_records_sound(job, job.step())  # Nothing was sampled from the faulty weights.


@pytest.mark.long
@pytest.mark.parametrize(
    "model, more",
    [
        ("tiny", ["train.lr=1e-3", "rollout.max_staleness=1"]),
        ("tiny", ["train.lr=1e-3", "lora.rank=4"]),
        pytest.param(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            ["train.lr=1e-6", "train.batch_size=1", "rollout.max_new_tokens=8"],
            marks=pytest.mark.alone,
        ),
    ],
    ids=["overlapped", "adapter", "real model"],
)
def test_g6_200_sound_syncs_raise_no_alarm(real_job, tiny_model, model, more):
    job = real_job(tiny_model() if model == "tiny" else model)
    command = job.start("learner.dtype=bf16", "train.steps=200", "checkpoint.every=0", *more)
    command.process.wait(1800)
    command.finish()
    with open_ledger(RunFolder(job.output)) as db:
        syncs = [detail for _, detail in read_records(db).verifications]
    for name in ("gap", "long_gap", "seconds"):
        values = [each[name] for each in syncs if each[name]]
        print(f"{name}: median {statistics.median(values):.3f}, largest {max(values):.3f}, of {len(values)}")
    gaps = [line["logprob_gap"] for line in job.metrics() if line["logprob_gap"]]
    print(f"logprob_gap: median {statistics.median(gaps):.3f}, largest {max(gaps):.3f}")
    assert len(syncs) >= 200 and all(each["compared"] for each in syncs)
    assert "gets no more work" not in command.stderr and "on the probe" not in command.stderr
    assert_records_sound(job, 200)
