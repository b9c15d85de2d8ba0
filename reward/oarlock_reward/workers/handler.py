"""Handlers, which serve the requests inside a reward worker."""

import asyncio
import inspect
import sys
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from oarlock_reward.user_code import explain
from oarlock_reward.workers.protocol import Traits

Reply = Callable[[int, bytes], None]

ASYNC_CALLS_AT_ONCE = 32


class Handler(Protocol):
    traits: Traits

    def run(self, requests: list[bytes], reply: Reply) -> None: ...


class Unusable(Exception):
    """A call gave no usable result. The message is worded to follow the name of what was called."""


class UserCode:
    """The base of handlers that call custom code, sync or async.

    Async calls overlap, on one event loop that lasts as long as the worker. Sync calls run outside any loop, so that
    they can start their own.
    """

    traits: Traits

    def __init__(self, path: str, timeout_s: float) -> None:
        self._path = path
        self._timeout_s = timeout_s
        self._runner = asyncio.Runner()
        self._runner.get_loop()  # For code that asks for the loop as it is imported.
        self._shown: set[tuple[type, str, int | None]] = set()

    async def handle(self, request: bytes) -> bytes:
        raise NotImplementedError

    def run(self, requests: list[bytes], reply: Reply) -> None:
        async def answer(index: int) -> None:
            reply(index, await self.handle(requests[index]))

        if self.traits.together > 1:
            self._runner.run(_all_of([answer(index) for index in range(len(requests))]))
            return
        for index in range(len(requests)):
            next(answer(index).__await__(), None)  # It never suspends: see `call`.

    async def call(self, function: Callable[[], Any], samples: int = 1) -> Any:
        """Calls `function`, awaits its result if need be, and turns anything that it raises into Unusable."""
        limit = None
        try:
            if not inspect.isawaitable(result := function()):
                return result
            if self.traits.together == 1:
                return self._runner.run(_all_of([result]))[0]
            async with asyncio.timeout(samples * self._timeout_s) as limit:
                return await result
        except BaseException as error:  # A checker's timeout need not be an Exception, and sys.exit is not.
            if limit and limit.expired():
                raise Unusable(f"failed: timed out after {samples * self._timeout_s:g} s") from None
            self._show_once(error)
            raise Unusable(f"raised {explain(error, self._path)}") from None

    def _show_once(self, error: BaseException) -> None:
        """Prints the traceback from the user's file on, once per place, so that a common error cannot fill the log."""
        frames = traceback.extract_tb(error.__traceback__)
        first = next((index for index, frame in enumerate(frames) if frame.filename == self._path), len(frames))
        own = traceback.format_list(frames[first:])
        if own and (place := (type(error), frames[-1].filename, frames[-1].lineno)) not in self._shown:
            self._shown.add(place)
            print(f"{''.join(own)}{explain(error, self._path)}", file=sys.stderr)


def calls_at_once(*functions: Any) -> int:
    is_async = any(inspect.iscoroutinefunction(each) for f in functions for each in (f, f.__call__))
    return ASYNC_CALLS_AT_ONCE if is_async else 1


async def _all_of(work: list[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*work)
