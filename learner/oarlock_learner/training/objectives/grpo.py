"""The per-token policy loss of GRPO, PPO and GSPO. Unless stated, tensors are [T]: the trained tokens, concatenated."""

from collections.abc import Callable

import torch
from torch import Tensor

from oarlock_common.config.objective_settings import KlEstimator, KlSettings, LossSettings
from oarlock_learner.training.objectives.reductions import for_each_token, sequence_sums

# Log-ratios are clamped to this before they are exponentiated.
_MAX_LOG_RATIO = 20.0


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def clipped_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, *, low: float, high: float, dual: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns PPO's clipped loss with a dual clip, and masks of where the clip and the dual clip took effect."""
    ratio = _ratio(logprobs - old_logprobs)
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    loss = torch.where(clipped > plain, clipped, plain)
    if dual is None:
        return loss, clipped > plain, torch.zeros_like(loss, dtype=torch.bool)
    capped = (advantages < 0) & (loss > -advantages * dual)
    return torch.where(capped, -advantages * dual, loss), clipped > plain, capped


def sequence_log_ratio(logprobs: Tensor, old_logprobs: Tensor, lengths: Tensor) -> Tensor:
    """Returns GSPO's sequence-level log-ratio for each token. lengths: [S].

    Its value is the completion's mean log-ratio, and its gradient is that of the token's log-probability.
    """
    means = sequence_sums((logprobs - old_logprobs).detach(), lengths) / lengths
    return (logprobs - logprobs.detach() + for_each_token(means, lengths, len(logprobs))).clamp(max=10)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    difference = logprobs - reference_logprobs
    k2 = difference.square() / 2
    match estimator.removesuffix("+"):
        case "k1":
            value = difference
        case "k2":
            value = k2
        case "abs":
            value = difference.abs()
        case _:
            x = (-difference).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
            value = (x.expm1() - x).clamp(-10, 10)
    return value.detach() + (k2 - k2.detach()) if estimator.endswith("+") else value


def importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, lengths: Tensor, loss: LossSettings) -> Tensor:
    """Returns truncated importance sampling (TIS) weights for the rollout-learner mismatch. lengths: [S].

    They correct for a sampler whose weights or rounding differ from the learner's.
    """
    log_ratio = old_logprobs - sampler_logprobs
    if loss.importance == "none":
        return torch.ones_like(log_ratio)
    if loss.importance == "sequence":
        log_ratio = for_each_token(sequence_sums(log_ratio, lengths), lengths, len(log_ratio))
    return _ratio(log_ratio).clamp(max=loss.importance_cap)


def token_losses(
    *,
    logprobs: Tensor,
    entropy: Tensor,
    old_logprobs: Tensor,
    sampler_logprobs: Tensor,
    reference_logprobs: Tensor | None,
    advantages: Tensor,
    lengths: Tensor,
    loss: LossSettings,
    kl: KlSettings,
    own_loss: Callable[..., Tensor] | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns each token's total loss (policy, entropy and KL terms), and per-token metrics to be averaged."""
    is_gspo = loss.policy == "gspo"
    moved = old_logprobs + sequence_log_ratio(logprobs, old_logprobs, lengths) if is_gspo else logprobs
    policy_loss, clipped, capped = clipped_loss(
        moved,
        old_logprobs,
        advantages,
        low=loss.clip_low,
        high=loss.clip_high,
        dual=None if is_gspo else loss.dual_clip,
    )
    if own_loss:
        policy_loss = own_loss(logprobs=logprobs, old_logprobs=old_logprobs, advantages=advantages, lengths=lengths)
    weights = importance_weights(old_logprobs, sampler_logprobs, lengths, loss)
    total = weights * policy_loss - loss.entropy_coef * entropy
    metrics = {
        "entropy": entropy,
        "clip_fraction": clipped,
        "dual_clip_fraction": capped,
        "update_kl": old_logprobs - logprobs,
        "importance_weight": weights,
    }
    if reference_logprobs is not None:
        metrics["kl"] = kl_estimate(logprobs, reference_logprobs, kl.estimator)
        total = total + kl.coef * metrics["kl"]
    return total, metrics
