"""What the step loop needs from a kind of training."""

from dataclasses import dataclass
from typing import Protocol

from oarlock.data.order import Cursor
from oarlock.orchestrator.batch_log import Sample
from oarlock.orchestrator.ledger import Metrics
from oarlock_protos.v1.common_pb2 import WeightsManifest


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    rows: list[int]
    cursor: Cursor  # After these rows.
    metrics: Metrics


class BatchSource(Protocol):
    def publish(self, weights: WeightsManifest) -> None:
        """The weights of a committed step are ready."""

    async def batch(self, step: int) -> Batch:
        """Asked for in order, once the weights of the step before have been published."""

    async def evaluate(self, step: int) -> Metrics:
        """Measures the weights that were just published."""
