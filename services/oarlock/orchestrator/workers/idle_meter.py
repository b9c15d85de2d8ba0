"""Measures how much of the time a role's services have nothing to do."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator


class IdleMeter:
    def __init__(self, services: Callable[[], int]) -> None:
        """`services` returns how many there are now."""
        self._services = services
        self._calls = Counter[str]()  # By service, for those that have any.
        self._since = time.monotonic()
        self._idle_s = self._total_s = 0.0

    @contextlib.contextmanager
    def working(self, name: str) -> Iterator[None]:
        self.note_time()
        self._calls[name] += 1
        try:
            yield
        finally:
            self.note_time()
            self._calls[name] -= 1
            if not self._calls[name]:
                del self._calls[name]

    def note_time(self) -> None:
        """Accounts for the time so far. Call it before the number of services changes."""
        seconds = time.monotonic() - self._since
        self._since += seconds
        services = max(self._services(), len(self._calls))
        self._total_s += seconds * services
        self._idle_s += seconds * (services - len(self._calls))

    def read(self) -> float | None:
        """Returns the mean idle share of the services since the last reading, or None if there were none."""
        self.note_time()
        share = self._idle_s / self._total_s if self._total_s else None
        self._idle_s = self._total_s = 0.0
        return share
