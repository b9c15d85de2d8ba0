"""Sets the number of rollout replicas by who waits for whom."""

import math

from oarlock.records.bottleneck import RECENT_STEPS
from oarlock_protos.v1.orchestrator_pb2 import StatusReply

LEARNER_WAITS = 0.25  # Past this share of its time, replicas are added.
_HEADROOM = 0.8  # One goes only if the rest would then be busy for no more than this share of the time.


def next_count(count: int, learner_idle: float, replicas_idle: float) -> int:
    """The shares are of a step's time."""
    if learner_idle > LEARNER_WAITS and 1 - replicas_idle > learner_idle / 2:  # Else it waits for something else.
        return min(2 * count, math.ceil(count / max(0.5, 1 - learner_idle)))
    return count - 1 if count * (1 - replicas_idle) < _HEADROOM * (count - 1) else count


class Autoscaler:
    def __init__(self, least: int, most: int) -> None:
        self._least, self._most = least, most
        self._since: dict[str, int] = {}  # The step of each job at which the present replicas were all at work.

    def decide(self, count: int, report: StatusReply) -> int:
        """It goes only by steps that were taken wholly with `count` replicas, and by the job that is worst off."""
        jobs = [job for job in report.jobs if job.state == "running" and job.HasField("replicas_idle_share")]
        working = [
            each for each in report.services if each.role == "rollout" and each.state == "ready" and each.version
        ]
        self._since = {job.id: self._since.get(job.id, job.step) for job in jobs if len(working) == count}
        wanted = count
        if self._since and all(job.step > self._since[job.id] + RECENT_STEPS for job in jobs):
            wanted = max(next_count(count, job.learner_idle_share, job.replicas_idle_share) for job in jobs)
        return max(self._least, min(self._most, wanted))
