"""One GRPO step on one rank."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from oarlock_common.settings import JobSettings
from oarlock_learner.micro_batch import MicroBatch
from oarlock_learner.objectives import grpo
from oarlock_learner.policy import TokenScores
from oarlock_learner.updates import Pass, plan_updates, run_updates
from oarlock_learner.zero import ZeroTrainer
from oarlock_protos.v1.learner_pb2 import Example

# The starting model's scores for a micro-batch, at a temperature.
Reference = Callable[[MicroBatch, float], TokenScores]


def train_step(
    trainer: ZeroTrainer, reference: Reference, step: int, settings: JobSettings, examples: Sequence[Example]
) -> dict[str, float]:
    temperature = settings.rollout.temperature
    other_terms = bool(settings.kl.coef or settings.loss.entropy_coef or settings.loss.moe_aux_coef)
    updates = plan_updates(trainer, step, settings, examples, lambda example: other_terms or example.advantage != 0)
    with torch.no_grad():
        passes = [each for update in updates for each in update] if settings.kl.coef else []
        reference_logprobs = {each: reference(each.batch, temperature).logprobs for each in passes}
        # The first update runs on the old weights, so its own forward pass will do.
        old = {each: trainer.forward(each.batch, temperature).logprobs for update in updates[1:] for each in update}

    def token_losses(each: Pass, scores: TokenScores) -> tuple[Tensor, dict[str, Tensor]]:
        batch, old_logprobs = each.batch, old.setdefault(each, scores.logprobs.detach())
        losses, figures = grpo.token_losses(
            logprobs=scores.logprobs,
            entropy=scores.entropy,
            old_logprobs=old_logprobs,
            sampler_logprobs=batch.sampler_logprobs,
            reference_logprobs=reference_logprobs.get(each),
            advantages=batch.advantages,
            lengths=batch.lengths,
            loss=settings.loss,
            kl=settings.kl,
        )
        gap = (old_logprobs - batch.sampler_logprobs).abs()
        return losses, {**figures, "logprob_gap": gap[batch.versions == step - 1], "logprob_gap_with_lag": gap}

    return run_updates(trainer, settings, updates, token_losses, temperature, settings.loss.entropy_coef != 0)
