"""An event loop whose clock jumps to the next timer, so that hours pass in a moment."""

import asyncio
import selectors
import time
from unittest import mock


class _Clock(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "Every task is waiting for another, and no timer is set."
        self.now += timeout
        return []


class Loop(asyncio.SelectorEventLoop):
    def run_in_executor(self, executor, function, *arguments):
        """At once, so that no time passes while a thread works."""
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def run(main, loop=Loop):
    """Runs a coroutine, with `time.monotonic` on the loop's clock."""
    clock = _Clock()
    with (
        mock.patch.object(time, "monotonic", lambda: clock.now),
        asyncio.Runner(loop_factory=lambda: loop(clock)) as runner,
    ):
        return runner.run(main)
