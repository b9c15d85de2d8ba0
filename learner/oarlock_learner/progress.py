"""Measures a process's progress, so that the watchdog can tell a long step from a hung one."""

import contextlib
import resource
import sys
import threading
import time
from pathlib import Path

PIECE_BYTES = 16 << 20  # Far more than an idle process moves for its logs and its health checks.
_WORKING_SHARE = 0.05  # The share of a core above which a thread is busy. A thread that polls takes less.

count = 0


def advance() -> None:
    """Records progress: a pass, an update or the transfer of one tensor has finished."""
    global count
    count += 1


def pieces_done() -> int:
    """Returns a counter that grows with each `advance`, and as the process does file I/O or fills its memory."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    moved = _total("/proc/self/io", "rchar", "wchar", "read_bytes", "write_bytes")
    moved += usage.ru_maxrss * 1024 + usage.ru_majflt * resource.getpagesize()  # These show reads of a mapped file.
    return count + moved // PIECE_BYTES


class ThreadGauge:
    """Tells whether the thread that created it is busy, even while the progress counter stands still."""

    def __init__(self, on_cpu: bool) -> None:
        self._on_cpu = on_cpu
        self._thread = threading.get_ident()
        self._last = self._read()

    def _read(self) -> tuple[float, float, object]:
        frame = sys._current_frames()[self._thread]
        cpu_s = time.clock_gettime(time.pthread_getcpuclockid(self._thread))
        return time.monotonic(), cpu_s, (frame.f_code, frame.f_lasti)

    def is_busy(self) -> bool:
        """Returns whether the thread has used CPU time since the last call.

        A thread that waits for a GPU spins, so on a GPU it must also have moved on in its code.
        """
        then, cpu_s_then, place_then = self._last
        now, cpu_s, place = self._last = self._read()
        return cpu_s - cpu_s_then > _WORKING_SHARE * (now - then) and (self._on_cpu or place != place_then)


class FlushGauge:
    """Tells whether the machine is flushing dirty pages to disk, which is what an fsync waits for."""

    def __init__(self) -> None:
        self._waiting_bytes = 0

    def is_busy(self) -> bool:
        """Returns whether the data waiting to be flushed has shrunk by over `PIECE_BYTES` since the last call."""
        before = self._waiting_bytes
        self._waiting_bytes = _total("/proc/meminfo", "Dirty", "Writeback") * 1024
        return before - self._waiting_bytes > PIECE_BYTES


def _total(path: str, *names: str) -> int:
    """Returns the sum of the named fields of a file in /proc, or 0 if the system has no such file."""
    with contextlib.suppress(OSError):
        lines = (line.replace(":", " ").split() for line in Path(path).read_text().splitlines())
        return sum(int(words[1]) for words in lines if words[0] in names)
    return 0
