"""PPO's GAE, advantage whitening and value loss. A list holds one 1-D tensor per completion, of its trained tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Moments(NamedTuple):
    """The mean and variance of some values, in a form that can be pooled across completions and ranks."""

    size: int
    mean: float
    squares: float  # The sum of squared deviations from the mean.

    @classmethod
    def of(cls, values: Tensor) -> Self:
        mean = (values := values.double()).mean()
        return cls(len(values), float(mean), float((values - mean).square().sum()))

    @classmethod
    def pooled(cls, parts: Sequence["Moments"]) -> Self:
        sizes, means, squares = torch.tensor(parts, dtype=torch.float64).T
        mean = sizes @ means / sizes.sum()
        return cls(int(sizes.sum()), float(mean), float(squares.sum() + sizes @ (means - mean).square()))


def discounted_sums(terms: Tensor, factor: float) -> Tensor:
    """Returns S [T], where S(t) = terms(t) + factor S(t + 1). Each pass doubles how many terms a sum covers."""
    sums = terms.clone()
    span = 1
    while span < len(sums):
        sums[:-span] += factor**span * sums[span:]
        span *= 2
    return sums


def gae(rewards: list[Tensor], values: list[Tensor], gamma: float, lam: float) -> list[Tensor]:
    """Returns generalized advantage estimates (GAE).

    A(t) = reward(t) + gamma V(t + 1) - V(t) + gamma lam A(t + 1), where V and A are 0 after a completion's end. With
    all values 0 and a `lam` of 1, it is the discounted reward-to-go.
    """
    advantages = []
    for reward, value in zip(rewards, values, strict=True):
        errors = reward.double() - value.double()
        errors[:-1] += gamma * value[1:].double()
        advantages.append(discounted_sums(errors, gamma * lam))
    return advantages


def whiten(advantages: list[Tensor], over: Moments | None = None) -> list[Tensor]:
    """Normalizes advantages to zero mean and unit sample variance over all tokens. A single token gets 0.

    `over` gives the moments of all tokens, if these are only some of them.
    """
    size, mean, squares = over or Moments.of(torch.cat(advantages))
    return [(each - mean) / math.sqrt(squares / max(1, size - 1) + 1e-8) for each in advantages]


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Returns PPO's clipped value loss, and a mask of where the clip took effect. All tensors are [T]."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.where(clipped > plain, clipped, plain) / 2, clipped > plain
