"""One GRPO step on one rank: its updates, their passes, and the figures that they add up to."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock_common.settings import JobSettings
from oarlock_learner.micro_batch import MicroBatch, collate
from oarlock_learner.objectives import grpo
from oarlock_learner.objectives.aggregation import UpdateSize, token_weights
from oarlock_learner.packing import mini_batches, pack_for_ranks
from oarlock_learner.policy import Policy
from oarlock_learner.tally import Tally
from oarlock_learner.zero import ZeroTrainer
from oarlock_protos.v1.learner_pb2 import Example


@dataclass
class _Pass:
    """A micro-batch, with what stays fixed for it throughout the step."""

    batch: MicroBatch
    weights: Tensor  # [T]
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None


def train_step(
    trainer: ZeroTrainer, reference: Policy | None, step: int, settings: JobSettings, examples: Sequence[Example]
) -> dict[str, float]:
    temperature = settings.rollout.temperature
    updates = [
        _plan_passes(trainer, settings, mini_batch)
        for mini_batch in mini_batches(examples, settings.train.mini_batch_size, settings.seed, step)
    ]
    with torch.no_grad():
        for index, passes in enumerate(updates):
            for each in passes:
                if reference:
                    each.reference_logprobs = reference(each.batch, temperature).logprobs
                if index > 0:  # The first update runs on the old weights, so its own forward pass will do.
                    each.old_logprobs = trainer.forward(each.batch, temperature).logprobs

    tally, norms = Tally(), []
    for passes in updates * settings.train.update_epochs:
        for each in passes:
            trainer.backward(_loss(trainer, each, step, settings, tally))
        norms.append(trainer.update())

    applied = [norm for norm in norms if norm is not None]
    tally = tally.over_all_ranks()
    return {
        **tally.means(),
        "loss": tally.sums["loss"] / max(1, len(norms)),
        "grad_norm": sum(applied) / len(applied) if applied else float("nan") if norms else 0.0,
        "updates": len(applied),
        "skipped_updates": len(norms) - len(applied),
    }


def _plan_passes(trainer: ZeroTrainer, settings: JobSettings, examples: Sequence[Example]) -> list[_Pass]:
    size = UpdateSize(tokens=sum(len(example.completion_ids) for example in examples), sequences=len(examples))
    scale_factor = settings.loss.scale_factor or settings.rollout.max_new_tokens
    max_tokens = 0 if trainer.policy.unpacked_because else settings.learner.micro_batch_tokens
    passes = []
    for pack in pack_for_ranks(examples, trainer.ranks, max_tokens)[trainer.rank]:
        batch = collate(pack, trainer.device)
        weights = token_weights(batch.lengths, size, settings.loss.aggregation, scale_factor)
        passes.append(_Pass(batch, weights * (not batch.is_filler)))
    return passes


def _loss(trainer: ZeroTrainer, each: _Pass, step: int, settings: JobSettings, tally: Tally) -> Tensor:
    """This micro-batch's part of its update's loss."""
    batch = each.batch
    scores = trainer.forward(batch, settings.rollout.temperature, train_entropy=settings.loss.entropy_coef != 0)
    if each.old_logprobs is None:
        each.old_logprobs = scores.logprobs.detach()
    losses, figures = grpo.token_losses(
        logprobs=scores.logprobs,
        entropy=scores.entropy,
        old_logprobs=each.old_logprobs,
        sampler_logprobs=batch.sampler_logprobs,
        reference_logprobs=each.reference_logprobs,
        advantages=batch.advantages,
        lengths=batch.lengths,
        loss=settings.loss,
        kl=settings.kl,
    )
    loss = (losses * each.weights).sum()
    if not batch.is_filler:
        gap = (each.old_logprobs - batch.sampler_logprobs).abs()
        tally.add(loss=loss, logprob_gap=gap[batch.versions == step - 1], logprob_gap_with_lag=gap, **figures)
    return loss
