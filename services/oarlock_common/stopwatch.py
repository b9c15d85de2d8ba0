"""Adds up the time in which something is under way."""

import contextlib
import time
from collections.abc import Callable, Iterator


class Stopwatch:
    """Measures the time during which any `running()` block is active. Overlapping blocks count once."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._users = 0
        self._seconds = self._since = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def read(self) -> float:
        """The seconds since the last reading."""
        self._count(0)
        seconds = self._seconds
        self._seconds = 0.0
        return seconds

    def _count(self, newcomers: int) -> None:
        now = self._clock()
        self._seconds += now - self._since if self._users else 0
        self._users = self._users + newcomers
        self._since = now
