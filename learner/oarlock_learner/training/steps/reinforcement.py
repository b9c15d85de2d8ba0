"""The RL training step, for GRPO, PPO and their variants."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock_common.config.objective_settings import LossSettings
from oarlock_common.config.own_functions import own_function
from oarlock_common.errors import InputError
from oarlock_learner.batching.micro_batch import MicroBatch
from oarlock_learner.distributed.metrics import Masked, Metric
from oarlock_learner.model.policy import TokenScores
from oarlock_learner.training.objectives import grpo
from oarlock_learner.training.per_token import PerToken
from oarlock_learner.training.steps.step import Models, Step
from oarlock_learner.training.steps.token_advantages import judged, token_advantages
from oarlock_learner.training.updates import Objective, Update, plan_updates, run_updates
from oarlock_protos.v1.learner_pb2 import Example


def train_step(models: Models, step: Step) -> dict[str, float]:
    settings = step.settings
    trainer = models.actor.trainer
    metrics = dict[str, float]()
    kl = settings.kl
    temperature = settings.rollout.temperature
    by_token = settings.has_token_advantages
    own_loss = _own_loss(settings.loss)
    other_terms = bool(by_token or own_loss or kl.coef or settings.loss.entropy_coef or settings.loss.moe_aux_coef)
    examples = judged(step.examples) if by_token else step.examples
    updates = plan_updates(trainer, step.number, settings, examples, lambda each: other_terms or each.advantage != 0)

    reference = models.reference.logprobs(settings, _examples(updates), updates) if kl.coef and updates else None
    # The first update runs on the old weights, so its forward pass gives its old log-probabilities, unless the rewards
    # need them earlier.
    early = updates if kl.in_reward and kl.coef else updates[1:]
    batches = [batch for update in early for batch in update.batches]
    old = PerToken.given(_examples(early), "logprobs") or PerToken.computed(
        _examples(early), batches, lambda batch: trainer.forward(batch, temperature)
    )
    first_logprobs: dict[int, Tensor] = {}  # By the id of a pass's first example, for the epochs after the first.

    def old_logprobs(update: Update, batch: MicroBatch, now: Tensor) -> Tensor:
        if early is updates or update is not updates[0]:
            return old.of(batch)
        return first_logprobs.setdefault(id(batch.examples[0]), now) if settings.train.update_epochs > 1 else now

    estimates = None
    if by_token and updates:
        values = models.critic.values(settings, examples) if models.critic else PerToken.given(examples, "values")
        estimates = token_advantages(settings, examples, old, reference, values)
        metrics |= estimates.metrics
        if models.critic and values:
            metrics |= models.critic.train(
                step.number, step.lr, step.skip, settings, examples, values, estimates.returns
            )

    def objective(update: Update, batch: MicroBatch, scores: TokenScores) -> tuple[Tensor, dict[str, Metric]]:
        before = old_logprobs(update, batch, scores.logprobs.detach())
        losses, token_metrics = grpo.token_losses(
            logprobs=scores.logprobs,
            entropy=scores.entropy,
            old_logprobs=before,
            sampler_logprobs=batch.sampler_logprobs,
            reference_logprobs=reference.of(batch) if reference and not kl.in_reward else None,
            advantages=estimates.advantages.of(batch) if estimates else batch.advantages,
            lengths=batch.lengths,
            loss=settings.loss,
            kl=kl,
            own_loss=own_loss,
        )
        gap = (before - batch.sampler_logprobs).abs()
        gaps: dict[str, Metric] = {
            "logprob_gap": Masked(gap, batch.versions == step.number - 1),
            "logprob_gap_with_lag": gap,
        }
        return update.over_tokens(batch, losses), {**token_metrics, **gaps}

    def objective_of(update: Update) -> Objective:
        return functools.partial(objective, update)

    applied = [] if step.number <= settings.critic.warmup_steps else updates
    return metrics | run_updates(trainer, settings, applied, objective_of, temperature, settings.loss.entropy_coef != 0)


def _examples(updates: Sequence[Update]) -> list[Example]:
    return [example for update in updates for example in update.examples]


def _own_loss(loss: LossSettings) -> Callable[..., Tensor] | None:
    if not (function := own_function(loss, "policy")):
        return None

    def checked(logprobs: Tensor, **others: Any) -> Tensor:
        found = function(logprobs=logprobs, **others)
        if not (torch.is_tensor(found) and found.shape == logprobs.shape and found.requires_grad):
            raise InputError(
                f"loss.policy: {loss.policy} must return a tensor with a loss for each token, as `logprobs` has, "
                "and with a gradient. Oarlock takes the mean."
            )
        return found

    return checked
