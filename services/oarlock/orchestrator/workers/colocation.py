"""Colocation (`rollout.take_turns`): the learner and the rollout replicas alternate on shared devices."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable


class Colocation:
    """A lock on the shared devices: replicas hold it together, and the learner alone, with the replicas asleep.

    Once the learner has asked for it, no replica starts anything.
    """

    def __init__(self, enabled: bool, put_replicas_to_sleep: Callable[[], Awaitable[None]]) -> None:
        self._enabled = enabled
        self._put_to_sleep = put_replicas_to_sleep
        self._door = asyncio.Lock()
        self._quiet = asyncio.Event()
        self._working = 0
        self._quiet.set()

    @contextlib.asynccontextmanager
    async def replica(self) -> AsyncIterator[None]:
        async with self._door:
            self._working += 1
            self._quiet.clear()
        try:
            yield
        finally:
            self._working -= 1
            if not self._working:
                self._quiet.set()

    @contextlib.asynccontextmanager
    async def learner(self) -> AsyncIterator[None]:
        async with self._door if self._enabled else contextlib.nullcontext():
            if self._enabled:
                await self._quiet.wait()
                await self._put_to_sleep()
            yield
