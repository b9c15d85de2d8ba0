"""The log-probability gap between a replica and the learner on a fixed text (the probe), and its limits."""

import math
import statistics
from collections.abc import Sequence

from oarlock_common.config.settings import JobSettings

# A probe starts with a short text of up to this many tokens. Any tokens after it are the long probe.
SHORT_PROBE_TOKENS = 32
# A long probe is judged by its worst segment, so that a fault at late positions is not averaged away.
STRETCHES = 8
_LEAST_STRETCH_TOKENS = 64
# Appears in a replica's error message if only the long probe shows its fault.
ON_LONG_PROBE = "on the long probe"


def is_exact(settings: JobSettings) -> bool:
    return settings.learner.dtype == settings.rollout.dtype == "fp32"


def widest_probe_limit(settings: JobSettings) -> float:
    return settings.rollout.probe_tolerance or (0.002 if is_exact(settings) else 0.25)


def long_probe_limit(settings: JobSettings) -> float:
    """Returns the long probe's gap limit. It is wider: rounding matters more on scrambled text and late positions."""
    return max(0.02, 2 * widest_probe_limit(settings))


def probe_gaps(differences: Sequence[float]) -> tuple[float, float]:
    """Returns the short text's gap and the long probe's (or 0), from each token's absolute difference."""
    short = differences[: SHORT_PROBE_TOKENS - 1]
    rest = differences[SHORT_PROBE_TOKENS - 1 :]
    count = max(1, min(STRETCHES, len(rest) // _LEAST_STRETCH_TOKENS))
    stretches = [rest[len(rest) * number // count : len(rest) * (number + 1) // count] for number in range(count)]
    return _gap(short), max(map(_gap, stretches))


def _gap(differences: Sequence[float]) -> float:
    """Returns the mean without the largest tenth, since in an MoE model rounding routes a few tokens differently."""
    if not all(map(math.isfinite, differences)):
        return math.inf
    return statistics.fmean(sorted(differences)[: len(differences) - len(differences) // 10]) if differences else 0.0
