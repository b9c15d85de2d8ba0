"""Adaptive KL controller for the KL penalty in the reward.

Each step's coefficient follows from the step before, so the ledger holds all of the controller's state.
"""

from oarlock.state.ledger import Intent
from oarlock_common.config.objective_settings import KlSettings
from oarlock_common.config.settings import JobSettings

_LARGEST_ERROR = 0.2


def adapted(coef: float, kl: float, samples: int, options: KlSettings) -> float:
    """Returns the next KL coefficient, by the proportional controller of Ziegler et al."""
    assert options.target
    error = max(-_LARGEST_ERROR, min(_LARGEST_ERROR, kl / options.target - 1))
    return coef * (1 + error * min(1, samples / options.horizon))


def kl_coef(options: KlSettings, before: Intent | None) -> float:
    """Returns the KL coefficient for the step after `before`. It restarts from `kl.coef` if that has been changed."""
    if not (
        options.target and before and JobSettings.model_validate_json(before.settings_json).kl.coef == options.coef
    ):
        return options.coef
    coef = before.metrics.get("kl_coef", options.coef)
    kl = before.metrics.get("kl")
    return coef if kl is None else adapted(coef, kl, before.metrics["samples"], options)
