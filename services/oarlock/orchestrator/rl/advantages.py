"""Advantage estimators (GRPO, Dr. GRPO, RLOO, REINFORCE++ or custom): one advantage for each completion of a group."""

import math
import statistics
from collections.abc import Sequence

from oarlock_common.config.objective_settings import LossSettings
from oarlock_common.config.own_functions import own_function
from oarlock_common.errors import InputError


def is_tied(rewards: Sequence[float | None]) -> bool:
    """Whether a group of two or more has zero variance: its scores, if it has any, are all equal."""
    return len(rewards) > 1 and len({reward for reward in rewards if reward is not None}) <= 1


def group_advantages(rewards: Sequence[float | None], normalize: bool, epsilon: float = 1e-6) -> list[float]:
    """Returns GRPO's advantages, (R - mean) / (std + epsilon), with the sample standard deviation.

    An unscored completion (None) gets 0, and counts toward neither the mean nor the deviation.
    """
    scored = [reward for reward in rewards if reward is not None]
    if is_tied(rewards) or not scored:
        return [0.0] * len(rewards)  # Exactly: dividing a rounding residue by 1e-6 would train on noise.
    mean, deviation = (statistics.mean(scored), statistics.stdev(scored)) if len(scored) > 1 else (0.0, 1.0)
    scale = deviation + epsilon if normalize else 1.0
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]


def advantages(rewards: Sequence[float | None], lengths: Sequence[int], loss: LossSettings) -> list[float]:
    """Returns each completion's advantage under the estimator `loss.advantage`.

    For per-token estimators (GAE, REINFORCE++) it returns the rewards, from which the learner computes token
    advantages.
    """
    scored = {index: reward for index, reward in enumerate(rewards) if reward is not None}
    match loss.advantage:
        case "grpo":
            return group_advantages(rewards, loss.normalize_advantages, loss.advantage_eps)
        case "dr_grpo" | "reinforce++_baseline":
            return group_advantages(rewards, normalize=False)
        case "rloo":  # R minus the mean of the others equals n / (n - 1) times (R minus the mean of all).
            return [each * len(scored) / max(1, len(scored) - 1) for each in group_advantages(rewards, normalize=False)]
        case "gae" | "reinforce++":
            return [reward or 0.0 for reward in rewards]
    own = _own(loss, list(scored.values()), [lengths[index] for index in scored]) if scored else []
    by_index = dict(zip(scored, own, strict=True))
    return [by_index.get(index, 0.0) for index in range(len(rewards))]


def _own(loss: LossSettings, rewards: list[float], lengths: list[int]) -> list[float]:
    """Calls the custom advantage function, and checks its result."""
    function = own_function(loss, "advantage")
    assert function
    found = function(rewards=rewards, lengths=lengths)
    try:
        if len(numbers := list(map(float, found))) == len(lengths) and all(map(math.isfinite, numbers)):
            return numbers
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"loss.advantage: {loss.advantage} must return a finite number for each of {rewards}; got {found!r:.200}."
    )
