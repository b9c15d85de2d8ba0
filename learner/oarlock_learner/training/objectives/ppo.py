"""Advantages that differ by token, and the critic's loss. A list has a 1-D tensor for each answer's trained tokens."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def gae(rewards: list[Tensor], values: list[Tensor], gamma: float, lam: float) -> list[Tensor]:
    """A(t) = reward(t) + gamma V(t + 1) - V(t) + gamma lam A(t + 1), where V and A are 0 after an answer's end.

    With all values 0 and a `lam` of 1, it is the discounted sum of the rewards to come.
    """
    reward, value = (pad_sequence(each).double() for each in (rewards, values))  # [longest, answers]
    advantage = reward - value
    advantage[:-1] += gamma * value[1:]
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += gamma * lam * advantage[t + 1]
    return [column[: len(each)] for column, each in zip(advantage.T, rewards, strict=True)]


def whiten(advantages: list[Tensor]) -> list[Tensor]:
    """Over all tokens, with the sample variance. One token alone gets 0."""
    whole = torch.cat(advantages)
    mean, variance = whole.mean(), whole.var() if len(whole) > 1 else whole.new_zeros(())
    return [(each - mean) / (variance + 1e-8).sqrt() for each in advantages]


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """All are [T]. Also returns where the clip took effect."""
    plain, clipped = (
        (values - returns).square(),
        (values.clamp(old_values - clip, old_values + clip) - returns).square(),
    )
    return torch.where(clipped > plain, clipped, plain) / 2, clipped > plain
