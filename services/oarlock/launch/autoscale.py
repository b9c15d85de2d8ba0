"""Autoscales the rollout replicas, by how long the learner and the replicas sit idle."""

import math

from oarlock.records.bottleneck import RECENT_STEPS
from oarlock_protos.v1.orchestrator_pb2 import StatusReply

LEARNER_WAITS = 0.25  # Replicas are added when the learner is idle for more than this share of its time.
_HEADROOM = 0.8  # A replica is removed only if the rest would then be busy for less than this share of the time.


def next_count(count: int, learner_idle: float, replicas_idle: float) -> int:
    """Returns the replica count to use next. `learner_idle` and `replicas_idle` are shares of a step's time."""
    if learner_idle > LEARNER_WAITS and 1 - replicas_idle > learner_idle / 2:  # Else rollout is not the bottleneck.
        return min(2 * count, math.ceil(count / max(0.5, 1 - learner_idle)))
    return count - 1 if count * (1 - replicas_idle) < _HEADROOM * (count - 1) else count


class Autoscaler:
    def __init__(self, least: int, most: int) -> None:
        self._least = least
        self._most = most
        self._since: dict[str, int] = {}  # By job, the step from which all the current replicas were working.

    def decide(self, count: int, report: StatusReply) -> int:
        """Returns the wanted number of replicas, going by the job that needs the most.

        Only steps that ran entirely with `count` replicas are considered.
        """
        jobs = [job for job in report.jobs if job.state == "running" and job.HasField("replicas_idle_share")]
        working = [
            each for each in report.services if each.role == "rollout" and each.state == "ready" and each.version
        ]
        self._since = {job.id: self._since.get(job.id, job.step) for job in jobs if len(working) == count}
        wanted = count
        if self._since and all(job.step > self._since[job.id] + RECENT_STEPS for job in jobs):
            wanted = max(next_count(count, job.learner_idle_share, job.replicas_idle_share) for job in jobs)
        return max(self._least, min(self._most, wanted))
