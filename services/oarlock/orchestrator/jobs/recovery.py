"""Fault tolerance: reloads a failed learner and restarts the step loop."""

import asyncio
import logging
import time
from collections import Counter

from oarlock.orchestrator.jobs.checkpoints import Checkpoints
from oarlock.orchestrator.jobs.loop import StepLoop
from oarlock.orchestrator.jobs.savings import Savings
from oarlock.orchestrator.sources.base import Context
from oarlock.orchestrator.workers.learner import LearnerFailure
from oarlock.state.ledger import Ledger
from oarlock_common.errors import DeadlineError, OarlockError, OutOfMemoryError
from oarlock_common.process.children import MEMORY_HINT
from oarlock_common.tasks import first_of
from oarlock_protos.v1.common_pb2 import Job

log = logging.getLogger(__name__)

_ROWS_NAMED = 32
_IDLE_ALLOWANCE = 3  # A failure between calls is less likely to be the job's own doing.


class Recovery:
    def __init__(self, context: Context, ledger: Ledger, checkpoints: Checkpoints, loop: StepLoop, job: Job) -> None:
        self._context = context
        self._learner = context.learner
        self._activity = context.activity
        self._ledger = ledger
        self._checkpoints = checkpoints
        self._loop = loop
        self._job = job
        self._failures: Counter[str] = Counter()  # Since the last commit, by task.
        self._counted_at = ledger.last_committed()
        self._may_keep_ranks = True
        self._savings = Savings(context.settings, ledger, self._learner)
        self._stop_by = 0.0  # Monotonic deadline, set once the job is told to stop.

    async def run(self, stop: asyncio.Event) -> bool:
        """Runs the step loop through learner failures, and returns whether the job finished.

        If `stop` is set first, it takes a checkpoint.
        """
        while not stop.is_set():
            try:
                if await first_of(self._attempt(), self._stopped(stop)):
                    return True
                if not stop.is_set():  # Only the learner is draining, though the job may be stopped next.
                    await first_of(self._loop.wind_up(), self._stopped(stop))
                if stop.is_set():
                    await self._stopped(stop)
                    await self._loop.wind_up(self._stop_by)
                await self._learner.release()
            except LearnerFailure as failure:
                await self._learner.release(failure.cause)
                self._judge(failure)
        return False

    async def _stopped(self, stop: asyncio.Event) -> bool:
        """Waits for `stop`, sets the deadline for the last checkpoint, and returns False."""
        await stop.wait()
        self._stop_by = self._stop_by or time.monotonic() + self._context.settings.timeouts.stop_s
        return False

    async def _attempt(self) -> bool:
        """Loads a learner and trains. Returns True when the job is finished, or False if the learner is draining."""
        with self._activity.phase("register", "a learner"):
            remote = await self._learner.acquire()

        async def lost() -> bool:
            await remote.lost.wait()
            await asyncio.sleep(1)  # A call in flight gives a more specific error.
            raise LearnerFailure(remote.error)

        return await first_of(self._load_and_train(), lost(), _false_once(remote.leaving))

    async def _load_and_train(self) -> bool:
        with self._activity.phase("load", "the learner to load the model"):
            loaded = await self._checkpoints.load(self._job, self._context.inputs.probe_ids, self._may_keep_ranks)
        self._may_keep_ranks = True
        self._activity.state = "running"
        await self._loop.run(loaded)
        return True

    def _judge(self, failure: LearnerFailure) -> None:
        """Records a learner failure, and raises unless another try is worthwhile."""
        cause = failure.cause
        task = failure.task
        committed = self._ledger.last_committed()
        if committed != self._counted_at:
            self._failures = Counter()
            self._counted_at = committed
        self._ledger.record_event("learner failed", committed, str(cause))
        self._context.metrics.learner_failures.inc()
        self._may_keep_ranks &= not isinstance(cause, DeadlineError)
        no_memory = isinstance(cause, OutOfMemoryError) or (self._failures[task] > 0 and MEMORY_HINT in str(cause))
        if no_memory and self._savings.try_next(failure):
            return
        self._failures[task] += 1
        if self._failures[task] >= self._context.settings.recovery.attempts * (1 if task else _IDLE_ALLOWANCE):
            raise OarlockError(self._verdict(failure, no_memory))
        log.warning("The learner failed%s, and is being recovered. %s", task and f" in {task}", cause)

    def _verdict(self, failure: LearnerFailure, no_memory: bool) -> str:
        times = self._failures[failure.task]
        task = failure.task or "weight syncs or waits"
        text = f"The learner failed {times} time(s) in {task}. {failure.cause}"
        if rows := self._ledger.rows_of(failure.step):
            more = f" and {len(rows) - _ROWS_NAMED} more" if len(rows) > _ROWS_NAMED else ""
            text += f"\nThe step's rows, from 0: {', '.join(map(str, rows[:_ROWS_NAMED]))}{more}."
        if no_memory:
            text += f"\n{self._savings.advice(failure)}"
        return text


async def _false_once(event: asyncio.Event) -> bool:
    await event.wait()
    return False
