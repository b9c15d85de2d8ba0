"""What a kind of training gives the step loop, and what the kinds have in common."""

import asyncio
import logging
import math
from dataclasses import dataclass, field
from typing import ClassVar

from oarlock.data.dataset import Census, Record
from oarlock.data.order import Cursor, DataOrder
from oarlock.orchestrator.activity import Activity
from oarlock.orchestrator.batch_log import Sample
from oarlock.orchestrator.group_store import GroupStore
from oarlock.orchestrator.inputs import Inputs
from oarlock.orchestrator.learner import Learner
from oarlock.orchestrator.ledger import Metrics
from oarlock.orchestrator.metrics import JobMetrics
from oarlock.orchestrator.registry import Registry
from oarlock_common.settings import JobSettings, TrainSettings
from oarlock_protos.v1.common_pb2 import Job, WeightsManifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Context:
    settings: JobSettings
    inputs: Inputs
    registry: Registry
    groups: GroupStore
    learner: Learner
    activity: Activity
    metrics: JobMetrics
    order: DataOrder
    cursor: Cursor  # Where the first batch that is not yet logged starts.
    last_step: int


@dataclass(frozen=True)
class Made:
    samples: list[Sample]
    metrics: Metrics  # They must count `samples` and `tokens`.
    skipped: dict[int, str] = field(default_factory=dict)  # Rows that were given up, and why.


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    rows: list[int]
    dropped: dict[int, str]  # Rows of this step that could not be used, and why.
    cursor: Cursor  # After all of them.
    metrics: Metrics


class BatchSource:
    """A step has fixed rows and waits for all of them, so slow ones are never put off to a later step."""

    # The evaluation's figure by which the best checkpoint is chosen, and 1 if higher is better or -1 if lower.
    goal: ClassVar[tuple[str, int]]
    # Whether samples/ gets the batch log's tokens too.
    keeps_tokens: ClassVar[bool]

    def __init__(self, context: Context, ahead: int) -> None:
        """Up to `ahead` batches are made while the learner trains."""
        self._context, self._settings, self._ahead = context, context.settings, ahead
        self._cursor = context.cursor
        self._under_way: dict[int, asyncio.Task[Batch]] = {}
        self._reported: set[str] = set()

    def describe_step(self) -> str:
        raise NotImplementedError

    async def make(self, step: int, epoch: int, records: list[Record]) -> Made:
        raise NotImplementedError

    async def evaluate(self, step: int) -> Metrics:
        """Measures the weights that were just published."""
        raise NotImplementedError

    async def check(self) -> None:
        """Whatever can still be refused before a model loads."""

    def load(self, job: Job) -> None:
        """Lets `run` start the source's own engines."""

    def publish(self, weights: WeightsManifest, base: WeightsManifest) -> None:
        """The weights of a committed step are ready."""

    async def run(self) -> None:
        """The source's work in the background. It lasts as long as the job, and ends it by raising."""
        await asyncio.Event().wait()

    async def close(self) -> None:
        for task in self._under_way.values():
            task.cancel()
        await asyncio.gather(*self._under_way.values(), return_exceptions=True)

    async def batch(self, step: int) -> Batch:
        """Asked for in order, once the weights of the step before have been published. It may be asked for again."""
        self._under_way.pop(step - 1, None)
        for upcoming in range(step, min(step + self._ahead, self._context.last_step) + 1):
            if upcoming not in self._under_way:
                epoch = self._cursor.epoch
                indices, self._cursor = self._context.order.take(self._cursor)
                self._under_way[upcoming] = asyncio.create_task(self._batch(upcoming, epoch, indices, self._cursor))
        return await asyncio.shield(self._under_way[step])

    async def _batch(self, step: int, epoch: int, indices: list[int], cursor: Cursor) -> Batch:
        train = self._context.inputs.train
        records = await asyncio.to_thread(train.take, indices)
        usable = self.usable(records, train.name, train.census)
        made = await self.make(step, epoch, usable)
        dropped = {record.row: record.note for record in records if record.dropped} | made.skipped
        counts = {"epoch": epoch, "cut_rows": sum(r.encoded.cut for r in usable), "dropped_rows": len(dropped)}
        return Batch(
            made.samples, [r.row for r in usable if r.row not in dropped], dropped, cursor, counts | made.metrics
        )

    def usable(self, records: list[Record], name: str, reported_at_start: Census) -> list[Record]:
        """Says so the first time that a row is lost for a new reason. The metrics count the rest."""
        for record in records:
            reason = record.dropped or "cut"
            if record.note and reason not in reported_at_start.examples and name + reason not in self._reported:
                self._reported.add(name + reason)
                log.warning("%s: a row is %s. %s", name, "dropped" if record.dropped else "cut", record.note)
        return [record for record in records if not record.dropped]


def describe_updates(train: TrainSettings, rows: int) -> str:
    return f"{count(math.ceil(rows / (train.mini_batch_size or rows)) * train.update_epochs, 'update')} a step"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
