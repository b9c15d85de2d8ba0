"""PPO's GAE, advantage whitening and value loss. A list holds one 1-D tensor per completion, of its trained tokens."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def gae(rewards: list[Tensor], values: list[Tensor], gamma: float, lam: float) -> list[Tensor]:
    """Returns generalized advantage estimates (GAE).

    A(t) = reward(t) + gamma V(t + 1) - V(t) + gamma lam A(t + 1), where V and A are 0 after a completion's end. With
    all values 0 and a `lam` of 1, it is the discounted reward-to-go.
    """
    reward, value = (pad_sequence(each).double() for each in (rewards, values))  # [longest, completions]
    advantage = reward - value
    advantage[:-1] += gamma * value[1:]
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += gamma * lam * advantage[t + 1]
    return [column[: len(each)] for column, each in zip(advantage.T, rewards, strict=True)]


def whiten(advantages: list[Tensor]) -> list[Tensor]:
    """Normalizes advantages to zero mean and unit sample variance over all tokens. A single token gets 0."""
    whole = torch.cat(advantages)
    mean = whole.mean()
    variance = whole.var() if len(whole) > 1 else whole.new_zeros(())
    return [(each - mean) / (variance + 1e-8).sqrt() for each in advantages]


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Returns PPO's clipped value loss, and a mask of where the clip took effect. All tensors are [T]."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.where(clipped > plain, clipped, plain) / 2, clipped > plain
