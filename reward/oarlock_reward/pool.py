"""Worker processes under deadlines. One that hangs or dies costs one verdict, and is replaced."""

import asyncio
import socket

from oarlock_common.children import Child
from oarlock_common.environment import python_module
from oarlock_common.errors import InputError, OarlockError
from oarlock_common.tasks import all_of
from oarlock_protos.v1.reward_pb2 import LoadRewardRequest, ScoreSample, Verdict
from oarlock_reward.worker import framed

IMPORT_TIMEOUT_S = 300


class Worker:
    """One process at a time, started when there is none."""

    def __init__(self, request: LoadRewardRequest) -> None:
        self._request = request
        self._child: Child | None = None

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        self._reader, self._writer = await asyncio.open_connection(sock=ours)
        with theirs:
            command = python_module("oarlock_reward.worker", str(theirs.fileno()))
            self._child = await Child.start("its worker", command, pass_fds=[theirs.fileno()])
        try:
            problem = (await self._ask(self._request, IMPORT_TIMEOUT_S)).error
        except OarlockError as error:
            problem = f"The reward {self._request.scorer.name} could not be loaded: {error}."
        if problem:
            await self.stop()
            raise InputError(problem)

    async def score(self, sample: ScoreSample) -> Verdict:
        try:
            if self._child is None or self._child.has_ended:  # One that died while idle costs no verdict.
                await self.stop()
                await self.start()
            return await self._ask(sample, self._request.timeout_s)
        except OarlockError as error:
            return Verdict(error=f"{self._request.scorer.name} failed: {error}")

    async def _ask(self, message: LoadRewardRequest | ScoreSample, timeout_s: float) -> Verdict:
        child, answered = self._child, False
        assert child
        try:
            async with asyncio.timeout(timeout_s):
                try:
                    self._writer.write(framed(message))
                    body = await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(4)))
                except (asyncio.IncompleteReadError, ConnectionError):
                    raise OarlockError(await child.obituary()) from None
            answered = True
            return Verdict.FromString(body)
        except TimeoutError:
            raise OarlockError(f"timed out after {timeout_s:g} s") from None
        finally:
            if not answered:  # Also when cancelled: a late answer must not be taken for the next sample's.
                await self.stop()

    async def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            self._writer.close()
            await child.stop(grace_s=0.2)


class WorkerPool:
    def __init__(self, request: LoadRewardRequest) -> None:
        self._workers = [Worker(request) for _ in range(request.workers)]
        self._idle: asyncio.Queue[Worker] = asyncio.Queue()
        self._stopped = False
        for worker in self._workers:
            self._idle.put_nowait(worker)

    async def start(self) -> None:
        await all_of(worker.start() for worker in self._workers)

    async def score(self, sample: ScoreSample) -> Verdict:
        worker = await self._idle.get()
        try:
            return Verdict(error="the reward was unloaded") if self._stopped else await worker.score(sample)
        finally:
            self._idle.put_nowait(worker)

    async def stop(self) -> None:
        self._stopped = True
        await all_of(worker.stop() for worker in self._workers)
