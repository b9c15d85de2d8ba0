"""Measures the rollout replicas' time in generation and in weight sync (`push_seconds`, `push_bytes`)."""

from collections.abc import Callable

from oarlock.orchestrator.workers.idle_meter import IdleMeter
from oarlock.state.ledger import Metrics
from oarlock_common.stopwatch import Stopwatch


class RolloutMeter:
    def __init__(self, replicas: Callable[[], int]) -> None:
        self.idle = IdleMeter(replicas)
        self._generation = Stopwatch()
        self._syncs = Stopwatch()
        self.generating = self._generation.running
        self.syncing = self._syncs.running
        self.sent_bytes = 0

    def read(self) -> Metrics:
        """Returns the metrics since the last reading, and resets them."""
        sent_bytes = self.sent_bytes
        self.sent_bytes = 0
        return {
            "generation_seconds": self._generation.read(),
            "rollout_idle": self.idle.read(),
            "push_seconds": self._syncs.read(),
            "push_bytes": sent_bytes,
        }
