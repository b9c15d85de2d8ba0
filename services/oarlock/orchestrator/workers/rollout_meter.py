"""What the replicas have spent their time on."""

from oarlock.state.ledger import Metrics
from oarlock_common.stopwatch import Stopwatch


class RolloutMeter:
    def __init__(self) -> None:
        self._generation, self._syncs = Stopwatch(), Stopwatch()
        self.generating, self.syncing = self._generation.running, self._syncs.running
        self.sent_bytes = 0

    def read(self) -> Metrics:
        """Since the last reading."""
        sent_bytes, self.sent_bytes = self.sent_bytes, 0
        return {
            "generation_seconds": self._generation.read(),
            "push_seconds": self._syncs.read(),
            "push_bytes": sent_bytes,
        }
