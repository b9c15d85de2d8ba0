"""Restarts local processes when they exit, with exponential backoff."""

import contextlib
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from oarlock_common.files import writing
from oarlock_common.process.children import Child

# A service that ran this long is restarted at once. After each shorter run, the wait doubles.
SETTLED_S = 20
_FIRST_WAIT_S = 0.25
_LONGEST_WAIT_S = 30
_MAX_FALSE_STARTS = 5


@dataclass
class Slot:
    """The restart state of one service, and its current process."""

    name: str
    child: Child | None = None
    started: float = 0
    short_lives: int = 0
    not_before: float = 0
    heard_from: bool = False  # One of its processes has got as far as serving.
    absent_s: float = 0  # How long the process has been missing from the orchestrator's status.
    draining: bool = False

    @property
    def is_hopeless(self) -> bool:
        return not self.heard_from and self.short_lives >= _MAX_FALSE_STARTS

    async def start(
        self, command: list[str], environment: dict[str, str], log: Path | None, stdout: TextIO | None = None
    ) -> Child:
        with contextlib.ExitStack() as held:
            streams: dict[str, Any] = {"stdout": stdout}
            if log:
                with writing(log.parent):
                    file = held.enter_context(log.open("ab"))
                streams = {"stdout": file, "stderr": file}
            self.child = await Child.start(self.name, command, environment, **streams)
        self.started = time.monotonic()
        self.absent_s = 0
        self.draining = False
        return self.child

    async def reap(self) -> str:
        """Cleans up after a process that has exited, sets the backoff, and returns a message for the log."""
        child = self.child
        self.child = None
        assert child
        await child.stop(grace_s=0)
        self.short_lives = self.short_lives + 1 if time.monotonic() - self.started < SETTLED_S else 0
        wait_s = min(_LONGEST_WAIT_S, _FIRST_WAIT_S * (2 ** min(self.short_lives, 10) - 1))
        self.not_before = time.monotonic() + wait_s
        return f"{await child.exit_reason()}. It is started again{f' in {wait_s:g} s' if wait_s else ''}."

    async def end(self) -> None:
        if child := self.child:
            child.signal(signal.SIGINT)
            await child.stop(grace_s=15)
