"""Turns each completion's reward into token advantages. Every rank computes them for the whole step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from oarlock_common.config.settings import JobSettings
from oarlock_learner.batching.packing import trained_count
from oarlock_learner.training.objectives import ppo
from oarlock_learner.training.objectives.grpo import kl_estimate
from oarlock_learner.training.per_token import PerToken
from oarlock_protos.v1.learner_pb2 import Example


class TokenAdvantages(NamedTuple):
    advantages: PerToken
    returns: PerToken
    metrics: dict[str, float]


def scored_examples(examples: Sequence[Example]) -> list[Example]:
    """Returns the examples that have trained tokens and a score. `no_verdict` marks an unscored one."""
    return [example for example in examples if trained_count(example) and not example.no_verdict]


def token_advantages(
    settings: JobSettings,
    examples: Sequence[Example],
    logprobs: PerToken | None,
    reference: PerToken | None,
    values: PerToken | None,
) -> TokenAdvantages:
    """Returns the token advantages and returns, by GAE, with their metrics.

    `logprobs` and `reference` are needed for a KL penalty in the reward, and `values` for PPO.
    """
    loss = settings.loss
    kl = settings.kl
    metrics = {}
    rewards = [torch.zeros(trained_count(example), dtype=torch.float64) for example in examples]
    baselines = [values[example] for example in examples] if values else [each.clone() for each in rewards]
    for reward, example in zip(rewards, examples, strict=True):
        reward[-1] = example.advantage
    if kl.in_reward and kl.coef:
        assert logprobs and reference
        penalties = [kl_estimate(logprobs[example], reference[example], kl.estimator) for example in examples]
        rewards = [reward - kl.coef * penalty for reward, penalty in zip(rewards, penalties, strict=True)]
        metrics["kl"] = float(torch.stack([penalty.mean() for penalty in penalties]).mean())

    advantages = ppo.gae(rewards, baselines, loss.gamma, loss.gae_lambda if values else 1)
    returns = [advantage + baseline for advantage, baseline in zip(advantages, baselines, strict=True)]
    if values:
        errors = torch.cat(advantages)
        targets = torch.cat(returns)
        metrics |= {"value": float(torch.cat(baselines).mean()), "return": float(targets.mean())}
        metrics["explained_variance"] = float(1 - errors.var(correction=0) / targets.var(correction=0))
    if loss.estimator.by_token:
        advantages = ppo.whiten(advantages)
    return TokenAdvantages(PerToken(examples, advantages), PerToken(examples, returns), metrics)
