"""What a job tries after its learner has run out of memory."""

import logging

import pytest

from oarlock.jobs.job_file import load_job
from oarlock.orchestrator.jobs.savings import candidates
from oarlock.records.run_folder import RunFolder
from oarlock.tools.fork import fork_run
from oarlock_common.errors import OarlockError
from tests.support import virtual_time
from tests.support.simulated import SimulatedJob, SimulatedLearner, job_settings

DPO = {"kind": "dpo"}  # It has a reference.
PPO = {"kind": "ppo", "reward": {"use": "gsm8k"}, "kl": {"coef": 0.1}}


def run(folder, fits, steps=1, **sections):
    learner = SimulatedLearner(1, 1)
    learner.fits = fits
    job = SimulatedJob(folder, job_settings(**sections), steps, learner=learner)
    assert virtual_time.run(job.run())
    job.audit()
    return learner


def memory(settings):
    learner = settings.learner
    return learner.gradient_checkpointing, settings.reference.offload, learner.zero_stage, learner.offload_optimizer


def needs_checkpointing(settings, task):
    return settings.learner.gradient_checkpointing or not task.startswith("step")


def needs_stage_3(settings, task):
    return settings.learner.zero_stage == 3


def test_savings_are_tried_in_order_and_each_is_announced(tmp_path, caplog):
    def fits(settings, task):
        return settings.learner.offload_optimizer or task == "loading"

    learner = run(tmp_path, fits, learner={"micro_batch_tokens": 16000}, **DPO)
    assert list(map(memory, learner.loads)) == [
        (False, False, 2, False),
        (False, False, 2, False),
        (True, False, 2, False),
        (True, True, 2, False),
        (True, True, 3, False),
        (True, True, 3, True),
    ]
    assert learner.micro_batch_tokens == 8000
    said = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert [line.partition("goes on with ")[2].partition(", which")[0] for line in said] == [
        "micro-batches of 8000 tokens",
        "learner.gradient_checkpointing=true",
        "reference.offload=true",
        "learner.zero_stage=3",
        "learner.offload_optimizer=true",
    ]


def test_an_error_while_loading_skips_the_savings_on_activations(tmp_path):
    loads = run(tmp_path, needs_stage_3, **DPO).loads
    assert list(map(memory, loads)) == [(False, False, 2, False), (False, True, 2, False), (False, True, 3, False)]


def test_savings_outlive_a_restart_even_before_the_first_commit(tmp_path):
    large = {"learner": {"micro_batch_tokens": 16000}}
    first = SimulatedLearner(2, 1)
    first.fits, first.faults[1] = needs_checkpointing, "crash"
    job = SimulatedJob(tmp_path, job_settings(**large), 1, learner=first)
    virtual_time.run(job.pre_empted(lambda: len(first.loads) == 3))
    second = run(tmp_path, needs_checkpointing, **large)
    assert (len(second.loads), second.begun, second.micro_batch_tokens) == (1, [1], 8000)


def test_other_memory_settings_drop_the_savings_but_for_the_checkpoints_layout(tmp_path):
    run(tmp_path, needs_stage_3, **DPO)
    for steps in (2, 3):
        loads = run(tmp_path, needs_stage_3, steps, learner={"ranks": 16}, **DPO).loads
        assert list(map(memory, loads)) == [(False, False, 3, False)]


def test_a_setting_that_the_user_now_gives_replaces_its_saving(tmp_path):
    run(tmp_path, needs_checkpointing)
    loads = run(tmp_path, lambda *_: True, 2, learner={"gradient_checkpointing": False}).loads
    assert list(map(memory, loads)) == [(False, False, 2, False)]


def test_a_forks_job_file_leaves_to_the_plan_what_its_source_did(tmp_path):
    run(tmp_path / "run", lambda *_: True, learner={"micro_batch_tokens": 16000})
    fork_run(RunFolder(tmp_path / "run"), tmp_path / "fork", 1)
    forked = load_job(tmp_path / "fork" / "job.yaml", [])
    assert "learner.ranks" in forked.unset and forked.learner.micro_batch_tokens == 16000


def test_a_fork_loads_with_the_layout_that_wrote_its_checkpoint(tmp_path):
    run(tmp_path / "run", needs_stage_3)
    fork_run(RunFolder(tmp_path / "run"), tmp_path / "fork", 1)
    assert run(tmp_path / "fork", needs_stage_3, 2).begun == [2]


def test_the_last_message_says_what_is_left_for_the_user(tmp_path):
    sections = {"reference": {"offload": False}, "recovery": {"attempts": 1}, **DPO}
    run(tmp_path, lambda settings, task: True, **sections)
    with pytest.raises(OarlockError) as failure:
        run(tmp_path, lambda settings, task: task == "loading", 2, **sections)
    assert str(failure.value).splitlines()[-1].split("; ")[:4] == [
        "Smaller micro-batches cannot help. It already has learner.gradient_checkpointing=true. "
        "What is left to try: reference.offload=true (the job sets reference.offload itself)",
        "learner.zero_stage=3 (in a new run, since this one's checkpoints fix it)",
        "learner.offload_optimizer=true (in a new run, since this one's checkpoints fix it)",
        "more learner.ranks",
    ]


@pytest.mark.parametrize(
    "sections, on_device, names",
    [
        (PPO, True, ["reference.offload", "critic.offload", "learner.zero_stage", "learner.offload_optimizer"]),
        (PPO, False, ["learner.zero_stage"]),
        (
            PPO | {"critic": {"ranks": 2}, "reference": {"ranks": 1}, "learner": {"ranks": 1}},
            True,
            ["learner.offload_optimizer"],
        ),
        (DPO | {"lora": {}}, True, ["learner.zero_stage"]),
        (DPO | {"lora": {"quantize": "nf4"}}, True, []),
    ],
    ids=["all", "host memory", "auxiliary models apart", "LoRA", "QLoRA"],
)
def test_only_savings_that_can_help_are_tried(sections, on_device, names):
    assert [saving.name for saving in candidates(job_settings(**sections), False, on_device)] == names
