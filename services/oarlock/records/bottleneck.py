"""Finds a job's bottleneck from the timings of its recent steps."""

from collections.abc import Mapping, Sequence
from typing import Any

RECENT_STEPS = 5
_WAITING, _OTHER = 0.3, 0.3  # Shares of the time that are worth acting on.

Steps = Sequence[Mapping[str, Any]]  # Lines of metrics.jsonl.


def _share(steps: Steps, name: str) -> float:
    return min(1.0, sum(step.get(name) or 0 for step in steps) / (sum(step["seconds"] for step in steps) or 1))


def learner_idle_share(steps: Steps) -> float:
    """Returns the fraction of the time in which the learner waited for a batch."""
    return _share(steps, "batch_seconds")


def replicas_idle_share(steps: Steps) -> float | None:
    """Returns the fraction of the time in which no replica was sampling, or None in a job with no replicas."""
    return 1 - _share(steps, "generation_seconds") if "generation_seconds" in steps[-1] else None


def limit(steps: Steps, overlapped: bool) -> str:
    """Describes the bottleneck in words, with what to do about it."""
    waiting = learner_idle_share(steps)
    training = _share(steps, "learner_seconds")
    if (other := 1 - waiting - training) > max(_OTHER, waiting):
        return f"saving, evaluating and recovering take {other:.0%} of the time: raise checkpoint.every or eval.every"
    if waiting <= _WAITING:
        return f"the learner is busy {training:.0%} of the time: give it more ranks"
    if (idle := replicas_idle_share(steps)) is None:
        return f"the learner waits for data {waiting:.0%} of the time: put the data on a faster disk"
    sampling = 1 - idle
    syncing = _share(steps, "push_seconds")
    if sampling >= max(syncing, waiting - sampling - syncing):
        advice = "add replicas" if overlapped else "add replicas, or on separate devices set rollout.max_staleness=1"
        return f"the learner waits for rollouts {waiting:.0%} of the time: {advice}"
    if syncing >= waiting - sampling - syncing:
        return f"weight sync takes {syncing:.0%} of the time: use bf16, LoRA or a faster network"
    return (
        f"the learner waits for rewards {waiting - sampling - syncing:.0%} of the time: add reward replicas or workers"
    )
