"""The built-in policy losses, which `loss.policy` names. Unless stated, tensors are [T]: the trained tokens.

They call only the tensors' own methods, so that a process without torch can import them to check a job's settings.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

Tensor: TypeAlias = Any

MAX_LOG_RATIO = 20.0  # Log-ratios are clamped to this before they are exponentiated.


class PolicyOptions(Protocol):
    """The settings under `loss` that a policy loss may read."""

    clip_low: float
    clip_high: float
    dual_clip: float | None


class PolicyInputs(NamedTuple):
    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    sequence_mean: Callable[[Tensor], Tensor]  # Gives each token the mean of its completion's values.


class PolicyTerms(NamedTuple):
    losses: Tensor
    clipped: Tensor  # A mask of where the clip took effect.
    dual_clipped: Tensor


@dataclass(frozen=True)
class PolicyLoss:
    function: Callable[[PolicyInputs, PolicyOptions], PolicyTerms]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # For the other settings under `loss`.
    zero_without_advantage: bool = False  # If so, a completion whose advantage is 0 needs no pass.


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def clipped_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, *, low: float, high: float, dual: float | None
) -> PolicyTerms:
    """Returns PPO's clipped loss, with a dual clip unless `dual` is None."""
    ratio = ratio_of(logprobs - old_logprobs)
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - low, 1 + high)
    is_clipped = clipped > plain
    losses = clipped.where(is_clipped, plain)
    if dual is None:
        return PolicyTerms(losses, is_clipped, is_clipped.new_zeros(is_clipped.shape))
    is_capped = (advantages < 0) & (losses > -advantages * dual)
    return PolicyTerms((-advantages * dual).where(is_capped, losses), is_clipped, is_capped)


def _clip(inputs: PolicyInputs, options: PolicyOptions) -> PolicyTerms:
    logprobs, old, advantages, _ = inputs
    return clipped_loss(logprobs, old, advantages, low=options.clip_low, high=options.clip_high, dual=options.dual_clip)


def _gspo(inputs: PolicyInputs, options: PolicyOptions) -> PolicyTerms:
    """Clips a log-ratio whose value is the completion's mean, and whose gradient is that of each token's own."""
    logprobs, old, advantages, sequence_mean = inputs
    log_ratio = (logprobs - logprobs.detach() + sequence_mean((logprobs - old).detach())).clamp(max=10)
    return clipped_loss(old + log_ratio, old, advantages, low=options.clip_low, high=options.clip_high, dual=None)


POLICY_LOSSES = {
    "clip": PolicyLoss(_clip, zero_without_advantage=True),
    "gspo": PolicyLoss(_gspo, defaults={"aggregation": "seq-mean-token-mean"}, zero_without_advantage=True),
}
