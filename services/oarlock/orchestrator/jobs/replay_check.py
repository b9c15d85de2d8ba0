"""Checks a replayed step against the record of its first run (guarantee G2)."""

import logging
import math

from oarlock.state.ledger import Intent, Ledger
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import OarlockError
from oarlock_protos.v1.learner_pb2 import StepReply

log = logging.getLogger(__name__)

_COMPARED = ("loss", "grad_norm", "critic_loss", "critic_grad_norm")
# Far more than bf16 changes, from the same weights. An RL loss is near 0, so it has an absolute margin too.
_RELATIVE = 0.1
_LOSS_MARGIN = 0.01


def replay_differs(settings: JobSettings, ledger: Ledger, intent: Intent, reply: StepReply) -> bool:
    """Returns whether a replay gave another result, and raises if rounding cannot explain that.

    It must be exact if it began from the same weights, on a learner that reports the same `numerics`.
    """
    pairs = {
        name: (before, now)
        for name in _COMPARED
        if (before := intent.metrics.get(name)) is not None and (now := reply.metrics.get(name)) is not None
        if before != now
    }
    numerics = ledger.numerics_of(intent.step)
    if not pairs and reply.weights.version.hash == intent.weights_hash:
        return not intent.weights_hash and numerics not in (
            "",
            reply.numerics,
        )  # A job with no replicas has no hash to go by.
    same_start = not ledger.was_replayed_differently(intent.step - 1, intent.step)
    is_exact = same_start and bool(numerics) and numerics == reply.numerics
    is_far = any(
        not math.isclose(*pair, rel_tol=_RELATIVE, abs_tol=_LOSS_MARGIN * name.endswith("loss"))
        for name, pair in pairs.items()
    )
    changes = ", ".join(f"{name} was {before:.9g} and is {now:.9g}" for name, (before, now) in pairs.items())
    problem = f"The replay of step {intent.step} differs from its first run: {changes or 'the weights are others'}."
    has_dropout = settings.lora and settings.lora.dropout  # Its masks depend on the micro-batches.
    if settings.recovery.strict_replay and (is_exact or (is_far and same_start and not has_dropout)):
        why = "On this learner it should be exact" if is_exact else "That is more than rounding"
        raise OarlockError(
            f"{problem} {why}. Look for a custom loss that is not deterministic, changed libraries or faulty hardware. "
            "To go on from the replay's weights, set recovery.strict_replay=false."
        )
    if is_far:
        log.warning("%s", problem)
    return True
