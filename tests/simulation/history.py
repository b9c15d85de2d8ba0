"""The record of all that happened in one simulated job."""

import time
from types import SimpleNamespace

from tests.simulation.processes import current


class History:
    def __init__(self, echo=None):
        """`echo` is given each event's line as it happens."""
        self.events, self._echo = [], echo
        self._began, self._is_closed = time.monotonic(), False

    def close(self):
        self._is_closed = True

    def note(self, what, **details):
        if self._is_closed:
            return
        who = process.name if (process := current.get()) else "cluster"
        at = time.monotonic() - self._began
        self.events.append(event := SimpleNamespace(index=len(self.events), at=at, who=who, what=what, **details))
        if self._echo:
            self._echo(_line(event))

    def of(self, *kinds):
        return [event for event in self.events if event.what in kinds]

    def lines(self):
        return [_line(event) for event in self.events]


def _line(event):
    details = " ".join(f"{name}={value}" for name, value in list(vars(event).items())[4:])
    return f"{event.at:9.4f} {event.who:<15} {event.what} {details}"
