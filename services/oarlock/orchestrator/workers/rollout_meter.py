"""What the replicas have spent their time on."""

from oarlock.state.ledger import Metrics
from oarlock_common.stopwatch import Stopwatch


class RolloutMeter:
    def __init__(self) -> None:
        self._generation, self._pushes = Stopwatch(), Stopwatch()
        self.generating, self.pushing = self._generation.running, self._pushes.running
        self.sent_bytes = 0

    def read(self) -> Metrics:
        """Since the last reading."""
        sent_bytes, self.sent_bytes = self.sent_bytes, 0
        return {
            "generation_seconds": self._generation.read(),
            "push_seconds": self._pushes.read(),
            "push_bytes": sent_bytes,
        }
