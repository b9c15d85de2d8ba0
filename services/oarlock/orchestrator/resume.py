"""Decides whether a run may go on under the settings that it is now given."""

import logging
from collections.abc import Mapping
from typing import Any

from oarlock.data.order import Cursor
from oarlock.job_file import fields
from oarlock.orchestrator.ledger import Ledger
from oarlock_common.errors import InputError
from oarlock_common.settings import JobSettings
from oarlock_protos.v1.reward_pb2 import Scorer

log = logging.getLogger(__name__)

# Settings that leave each step's maths as it is. Files are compared by their contents, not by these paths.
_FREE = (
    *("model", "output_dir", "data.train", "data.eval", "data.config", "data.train_split", "data.eval_split"),
    *("hub", "data.directory", "data.encoding", "data.bad_rows", "learner.packing", "learner.attention", "track"),
    *("train.steps", "train.epochs", "train.max_skipped_steps"),
    *("rollout.replicas", "rollout.tensor_parallel_size", "rollout.memory_share", "rollout.enforce_eager"),
    *("rollout.probe_tolerance", "rollout.shared_memory", "rollout.take_turns", "rollout.weight_transfer"),
    *("learner.ranks", "learner.zero_stage", "learner.offload_optimizer"),
    *("learner.micro_batch_tokens", "learner.gradient_checkpointing", "learner.sequence_parallel"),
    *("learner.shard_within_node", "learner.deepspeed", "learner.memory_share"),
    *("rollout.max_sequences", "rollout.vllm", "rollout.max_logprob_gap"),
    *("reference", "critic.model", "critic.offload", "critic.ranks"),
    *("rollout.max_tied_steps", "environment.use"),
    *("reward", "eval", "checkpoint", "timeouts", "storage", "recovery"),
)
_INPUTS = {"data": "the training rows, or their tokens", "environment": "the environment"}


def check_resume(ledger: Ledger, settings: JobSettings, inputs: Mapping[str, str], allow_changes: bool) -> None:
    stored = ledger.settings()
    if stored is None or not ledger.last_logged():
        return
    before, inputs_before = JobSettings.model_validate(stored[0]), stored[1]
    elsewhere = "or choose another output_dir."
    if inputs["model"] != inputs_before["model"]:
        raise InputError(
            f"The run in {settings.output_dir} began from other weights ({before.model}). Use those, {elsewhere}"
        )
    for name in before.companions.keys() & settings.companions.keys():
        if inputs.get(name) != inputs_before.get(name):
            raise InputError(f"The run in {settings.output_dir} began with another {name}.model. Use that, {elsewhere}")
    if (before.kind, before.lora) != (settings.kind, settings.lora):
        raise InputError(
            f"The run in {settings.output_dir} has another `kind` or other `lora` settings. Set them back, {elsewhere}"
        )
    if ledger.checkpoints():
        for name, value in settings.learner.checkpoint_layout().items():
            if value != (saved := before.learner.checkpoint_layout()[name]):
                raise InputError(
                    f"The run's checkpoints were written with learner.{name}={saved}, and cannot be loaded with "
                    f"{value}. Set it back, {elsewhere}"
                )
    changes = [
        f"{name}: changed" if name == "loss.code" else f"{name}: {_get(before, name)!r} -> {_get(settings, name)!r}"
        for name, _ in fields()
        if name not in _FREE and name.partition(".")[0] not in _FREE and _get(before, name) != _get(settings, name)
    ]
    changes += [f"{what}: changed" for name, what in _INPUTS.items() if inputs[name] != inputs_before[name]]
    if inputs["reward"] not in (inputs_before["reward"], ledger.rewards.active()):
        changes.append(f"the reward's code or options: {ledger.rewards.active()} -> {inputs['reward']}")
    listing = "".join(f"\n  {change}" for change in changes)
    if changes and not allow_changes:
        raise InputError(
            f"These changes would alter the maths of the run in {settings.output_dir}:{listing}\n"
            f"Undo them, pass --allow-changes, {elsewhere}"
        )
    train = settings.train
    if (train.schedule != "constant" or train.warmup_ratio) and (train.steps, train.epochs) != (
        before.train.steps,
        before.train.epochs,
    ):
        log.warning("The learning rate's schedule is stretched to the run's new end, so the rate will jump.")
    if changes:
        log.warning("From step %d on:%s", ledger.last_logged() + 1, listing)


def resume_stage(ledger: Ledger, settings: JobSettings) -> JobSettings:
    """The default ZeRO stage follows the number of ranks, which may change; a checkpoint's stage may not."""
    if settings.learner.zero_stage is not None or not ledger.checkpoints() or not (stored := ledger.settings()):
        return settings
    return settings.replace("learner", zero_stage=JobSettings.model_validate(stored[0]).learner.stage)


def resume_reward(ledger: Ledger, own: Scorer) -> Scorer:
    """A reward that was swapped in stays, for as long as the job's `own` is as it was."""
    stored, active = ledger.settings(), ledger.rewards.active()
    if not stored or stored[1]["reward"] != own.version or active == own.version:
        return own
    log.info("The job goes on with %s, which was swapped in for its own reward.", active)
    return ledger.rewards.scorer(active)


def resume_cursor(ledger: Ledger, inputs: Mapping[str, str]) -> Cursor:
    """Where the next batch starts. Mending rows in place, or tokenising them another way, does not move it."""
    last = ledger.intent(ledger.last_logged())
    if last is None:
        return Cursor()
    if last.cursor.offset and ledger.inputs_of(last.step)["order"] != inputs["order"]:
        log.warning("The usable rows or their order have changed, so epoch %d starts again.", last.cursor.epoch)
        return Cursor(last.cursor.epoch, 0)
    return last.cursor


def _get(settings: JobSettings, name: str) -> Any:
    value: Any = settings
    for part in name.split("."):
        value = getattr(value, part, None)
    return value
