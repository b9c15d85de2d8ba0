"""Applies a job's advantage estimator, built-in or custom, to a group's rewards."""

import math
from collections.abc import Sequence

from oarlock_common.algorithms.estimators import ESTIMATORS
from oarlock_common.config.custom_functions import custom_function
from oarlock_common.config.objective_settings import LossSettings
from oarlock_common.errors import InputError


def advantages(rewards: Sequence[float | None], lengths: Sequence[int], loss: LossSettings) -> list[float]:
    """Returns each completion's advantage under the estimator `loss.advantage`.

    For per-token estimators (GAE, REINFORCE++) it returns the rewards, from which the learner computes token
    advantages.
    """
    if estimator := ESTIMATORS.get(loss.advantage):
        return estimator.function(rewards, loss)
    scored = {index: reward for index, reward in enumerate(rewards) if reward is not None}
    own = _own(loss, list(scored.values()), [lengths[index] for index in scored]) if scored else []
    by_index = dict(zip(scored, own, strict=True))
    return [by_index.get(index, 0.0) for index in range(len(rewards))]


def _own(loss: LossSettings, rewards: list[float], lengths: list[int]) -> list[float]:
    """Calls the custom advantage function, and checks its result."""
    function = custom_function(loss, "advantage")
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
