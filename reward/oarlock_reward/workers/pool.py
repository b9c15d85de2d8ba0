"""A pool of reward workers. A worker that hangs, dies or outgrows its memory fails only the call to blame."""

import asyncio
import logging
import math
import time
from collections import deque
from dataclasses import dataclass

from oarlock_common.errors import OarlockError, describe
from oarlock_common.tasks import all_of
from oarlock_protos.v1.reward_pb2 import LoadRewardRequest, Part
from oarlock_reward.workers.process import WorkerProcess
from oarlock_reward.workers.protocol import Traits

log = logging.getLogger(__name__)

# Quick calls are sent to a worker in batches, sized to take no longer than this.
_ERRAND_S = 0.02


@dataclass(eq=False)
class _Call:
    request: bytes
    allowed_s: float
    reply: asyncio.Future[bytes | str]
    alone: bool = False  # Retry it alone: its batch failed, and any of the calls may have been the cause.


class WorkerPool:
    def __init__(self, job: LoadRewardRequest, part: Part, size: int) -> None:
        self._name = part.name
        self._workers = [WorkerProcess(job, part) for _ in range(size)]
        self._queue: deque[_Call] = deque()
        self._has_work = asyncio.Event()
        self._serving: list[asyncio.Task[None]] = []
        self._call_s = math.inf

    async def start(self) -> Traits:
        [self._traits, *_] = await all_of(worker.start() for worker in self._workers)
        self._serving = [asyncio.create_task(self._serve(worker)) for worker in self._workers]
        return self._traits

    def call(self, request: bytes, allowed_s: float) -> asyncio.Future[bytes | str]:
        """Queues a request. The future gives the worker's reply as bytes, or the reason for a failure as str."""
        call = _Call(request, allowed_s, asyncio.get_running_loop().create_future())
        self._queue.append(call)
        self._has_work.set()
        return call.reply

    async def _serve(self, worker: WorkerProcess) -> None:
        while True:
            await self._has_work.wait()
            if calls := self._take():
                await self._run(worker, calls)
            else:
                self._has_work.clear()

    def _take(self) -> list[_Call]:
        most = self._traits.together if self._traits.together > 1 else _ERRAND_S / self._call_s
        count = max(1, min(most, len(self._queue) / len(self._workers)))
        calls = list[_Call]()
        while self._queue and len(calls) < count and not (calls and (calls[0].alone or self._queue[0].alone)):
            if not (call := self._queue.popleft()).reply.cancelled():
                calls.append(call)
        return calls

    async def _run(self, worker: WorkerProcess, calls: list[_Call]) -> None:
        unanswered = dict(enumerate(calls))
        in_turn = self._traits.together == 1
        started = time.monotonic()

        def allowed_s() -> float:
            return max((call.allowed_s for call in unanswered.values()), default=math.inf)

        try:
            await worker.make_ready()
        except Exception as error:
            for call in calls:
                _settle(call, describe(error))
            return
        try:
            await worker.ask([call.request for call in calls], lambda i, r: _settle(unanswered.pop(i), r), allowed_s)
        except Exception as error:
            log.warning("%s: %s. The worker is replaced.", self._name, describe(error))
            left = list(unanswered.values())
            if left and (in_turn or len(left) == 1 or not isinstance(error, OarlockError)):
                _settle(left.pop(0), describe(error))
            for call in reversed(left):
                call.alone = not in_turn
                self._queue.appendleft(call)
            self._has_work.set()
        self._call_s = (time.monotonic() - started) / len(calls)

    async def stop(self) -> None:
        """Stops the workers. The futures of calls in flight never resolve."""
        for task in self._serving:
            task.cancel()
        await asyncio.gather(*self._serving, return_exceptions=True)
        await all_of(worker.stop() for worker in self._workers)


def _settle(call: _Call, reply: bytes | str) -> None:
    if not call.reply.done():
        call.reply.set_result(reply)
