"""Group-relative advantages."""

import statistics
from collections.abc import Sequence

_EPSILON = 1e-6


def is_tied(rewards: Sequence[float | None]) -> bool:
    """Whether a group of two or more has nothing to teach, because its verdicts are all the same."""
    return len(rewards) > 1 and len({reward for reward in rewards if reward is not None}) <= 1


def group_advantages(rewards: Sequence[float | None], normalize: bool) -> list[float]:
    """(R - mean) / (std + 1e-6), with the sample deviation. None is "no verdict": it gets 0 and moves neither."""
    scored = [reward for reward in rewards if reward is not None]
    if is_tied(rewards) or not scored:
        return [0.0] * len(rewards)  # Exactly: dividing a rounding residue by 1e-6 would train on noise.
    mean, deviation = (statistics.mean(scored), statistics.stdev(scored)) if len(scored) > 1 else (0.0, 1.0)
    scale = deviation + _EPSILON if normalize else 1.0
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]
