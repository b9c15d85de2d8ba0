"""Audits that rollout replicas matched the learner's log-probabilities, at each weight sync and on trained tokens."""

import itertools

from oarlock.tools.audit.records import Breach, Records, Step

# The logprob_gap limit for steps that were logged without one. Rounding does not exceed it in two consecutive steps.
_UNRECORDED_LIMIT = 0.15


def check_agreement(records: Records) -> None:
    for number, detail in records.verifications:
        for gap, limit in ((detail["gap"], detail["limit"]), (detail["long_gap"], detail["long_limit"])):
            if not gap <= limit:
                found = f"with a gap of {gap:.3g} on the probe, over the limit of {limit:.3g}"
                raise Breach("G6", f"{detail['replica']} was accepted at step {number} {found}.")
    # By raising the setting, a user accepts the gaps that are within it.
    accepted = max((_rollout(step).get("max_logprob_gap") or 0 for step in records.steps[-1:]), default=0)
    for step in records.committed:
        metrics = step.metrics or {}
        for name in ("logprob_gap", "logprob_gap_with_lag"):
            gap = metrics.get(name)
            limit = metrics.get(f"{name}_limit")
            if gap is not None and limit is not None and gap > max(limit, accepted):
                raise Breach("G6", f"in step {step.number}, {name} is {gap:.3g}, over its limit of {limit:.3g}.")
    for pair in itertools.pairwise(records.committed):
        if all(_is_wide_without_a_limit(step, accepted) for step in pair):
            gaps = " and ".join(f"{(step.metrics or {})['logprob_gap']:.3g}" for step in pair)
            raise Breach("G6", f"logprob_gap is {gaps} in steps {pair[0].number} and {pair[1].number}, too wide.")


def _is_wide_without_a_limit(step: Step, accepted: float) -> bool:
    metrics = step.metrics or {}
    rollout = _rollout(step)
    if "logprob_gap_limit" in metrics or metrics.get("logprob_gap") is None or metrics.get("staleness"):
        return False
    limit = max(_UNRECORDED_LIMIT, rollout.get("probe_tolerance") or 0) / min(1, rollout["temperature"])
    return metrics["logprob_gap"] > max(limit, accepted)


def _rollout(step: Step) -> dict[str, float]:
    return step.settings.get("rollout") or {}
