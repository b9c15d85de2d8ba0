"""The loss functions, against numbers worked by hand."""

import math

import pytest
import torch

from oarlock_common.algorithms.policy_losses import clipped_loss
from oarlock_common.config.objective_settings import KlSettings, LossSettings
from oarlock_learner.training.objectives import grpo, ppo
from oarlock_learner.training.objectives.aggregation import UpdateSize, token_weights


@pytest.mark.parametrize(
    "ratio, advantage, loss, gradient",
    [
        (1.0, 2.0, -2.0, -2.0),
        (1.25, 2.0, -2.5, -2.5),  # Inside the wider upper clip.
        (1.5, 2.0, -2.56, 0.0),
        (0.5, 2.0, -1.0, -1.0),
        (0.5, -2.0, 1.6, 0.0),
        (2.0, -2.0, 4.0, 4.0),
        (5.0, -2.0, 6.0, 0.0),  # The dual clip.
        (5.0, 0.0, 0.0, 0.0),
    ],
)
def test_clipped_loss(ratio, advantage, loss, gradient):
    logprobs = torch.tensor([math.log(ratio)], requires_grad=True)
    found, *_ = clipped_loss(logprobs, torch.zeros(1), torch.tensor([advantage]), low=0.2, high=0.28, dual=3)
    found.backward()
    assert (found.item(), logprobs.grad.item()) == pytest.approx((loss, gradient))


@pytest.mark.parametrize(
    "estimator, value, gradient",
    [
        ("k1", -0.5, 1.0),
        ("abs", 0.5, -1.0),
        ("k2", 0.125, -0.5),
        ("k3", 0.148721, -0.648721),
        ("k1+", -0.5, -0.5),
        ("k3+", 0.148721, -0.5),
    ],
)
def test_kl_estimators(estimator, value, gradient):
    logprobs = torch.tensor([-1.5], requires_grad=True)
    found = grpo.kl_estimate(logprobs, torch.tensor([-1.0]), estimator)
    found.backward()
    assert (found.item(), logprobs.grad.item()) == pytest.approx((value, gradient), abs=1e-6)


@pytest.mark.parametrize("mode, weights", [("token", [1.5, 2, 0.5]), ("sequence", [2, 2, 0.5]), ("none", [1, 1, 1])])
def test_importance_weights_are_truncated(mode, weights):
    old, lengths = torch.tensor([1.5, 3.0, 0.5]).log(), torch.tensor([2, 1])
    found = grpo.importance_weights(old, torch.zeros(3), lengths, LossSettings(importance=mode))
    assert found.tolist() == pytest.approx(weights)


@pytest.mark.parametrize(
    "mode, expected",
    [
        ("token-mean", 4.0),
        ("token-sum", 16.0),
        ("seq-mean-token-sum", 8.0),
        ("seq-mean-token-mean", 6.0),
        ("seq-mean-token-sum-norm", 1.6),
    ],
)
def test_aggregation(mode, expected):
    weights = token_weights(torch.tensor([3, 1]), UpdateSize(tokens=4, sequences=2), mode, scale_factor=5)
    assert (weights * torch.tensor([1.0, 2.0, 3.0, 10.0])).sum().item() == pytest.approx(expected)


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "k3+"])
@pytest.mark.parametrize("importance", ["token", "sequence"])
def test_a_log_ratio_of_100_stays_finite_with_or_without_weight(estimator, importance):
    logprobs = torch.tensor([0.0, -100.0] * 4, requires_grad=True)
    other = torch.tensor([-100.0, 0.0] * 4)
    losses, _ = grpo.token_losses(
        logprobs=logprobs,
        entropy=torch.zeros(8),
        old_logprobs=other,
        sampler_logprobs=logprobs.detach(),
        reference_logprobs=other,
        advantages=torch.tensor([1.0, 1.0, -1.0, -1.0] * 2),
        lengths=torch.tensor([1, 7]),
        loss=LossSettings(importance=importance),
        kl=KlSettings(coef=0.1, estimator=estimator),
    )
    total = (losses * torch.tensor([1.0] * 4 + [0.0] * 4)).sum()
    total.backward()
    assert total.isfinite() and logprobs.grad.isfinite().all()
    assert logprobs.grad[4:].tolist() == [0] * 4


@pytest.mark.parametrize("gamma, lam", [(1, 1), (0.99, 0.95), (1, 0), (0.5, 0.1)])
def test_gae_equals_its_recursion_at_any_length(gamma, lam):
    torch.manual_seed(0)
    rewards, values = ([torch.randn(length) for length in (1, 2, 3, 64, 65, 9001)] for _ in range(2))
    for reward, value, found in zip(rewards, values, ppo.gae(rewards, values, gamma, lam), strict=True):
        backwards, next_value = [0.0], 0.0
        for r, v in zip(reversed(reward.tolist()), reversed(value.tolist()), strict=True):
            backwards.append(r + gamma * next_value - v + gamma * lam * backwards[-1])
            next_value = v
        assert found.tolist() == pytest.approx(backwards[:0:-1], abs=1e-10)


def test_whitening_by_pooled_moments_equals_whitening_all_tokens_at_once():
    torch.manual_seed(0)
    parts = [torch.randn(length, dtype=torch.float64) * length + 1e6 - length for length in (1, 7, 300)]
    whole = torch.cat(parts)
    pooled = ppo.Moments.pooled([ppo.Moments.of(part) for part in parts])
    one_by_one = [ppo.whiten([part], pooled)[0] for part in parts]
    for found in (one_by_one, ppo.whiten(parts)):
        torch.testing.assert_close(torch.cat(found), (whole - whole.mean()) / whole.std())
    assert ppo.whiten([torch.tensor([3.0])])[0].tolist() == [0]
