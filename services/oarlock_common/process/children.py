"""Child processes that cannot outlive their parent, however it ends."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from oarlock_common.process.environment import child_environment

# Leads the child's process group and reads a pipe that only the parent holds. When the parent dies, even
# by SIGKILL, the pipe closes and the guard ends the group, with whatever the child has started in it.
ORPHAN_S = 5
_GUARD = f"trap '' TERM HUP; read _; kill -TERM 0; sleep {ORPHAN_S}; kill -KILL 0"

# The kernel ends the largest process with SIGKILL when memory runs out.
MEMORY_HINT = ", perhaps for lack of memory"


class Child:
    def __init__(self, name: str, process: asyncio.subprocess.Process, guard: subprocess.Popen[bytes]) -> None:
        self.name = name
        self._process = process
        self._guard = guard
        # One waiter for all callers: asyncio never forgets a waiter that was cancelled.
        self._ended = asyncio.Event()
        self._watcher = asyncio.create_task(process.wait())
        self._watcher.add_done_callback(lambda _: self._ended.set())

    @classmethod
    async def start(
        cls, name: str, command: Sequence[str], environment: Mapping[str, str] | None = None, **options: Any
    ) -> Self:
        """Starts `command`. `environment` is added to this process's, and `options` are `subprocess.Popen`'s."""
        quiet = subprocess.DEVNULL
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
        )
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                env={**child_environment(), **(environment or {})},
                stdin=quiet,
                process_group=guard.pid,
                **options,
            )
        except BaseException:
            _end_group(guard)
            raise
        return cls(name, process, guard)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def signal(self, number: int) -> None:
        """Sends a signal to the child alone, not to its process group."""
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(number)

    async def wait(self) -> int:
        await self._ended.wait()
        return self._watcher.result()

    async def exit_reason(self) -> str:
        """Waits for the child to end, and says how it did."""
        status = await self.wait()
        if status >= 0:
            return f"{self.name} exited with status {status}"
        hint = MEMORY_HINT if status == -signal.SIGKILL else ""
        return f"{self.name} was ended by signal {-status} ({signal.strsignal(-status)}){hint}"

    async def stop(self, grace_s: float = 5) -> None:
        """Asks the child and its descendants to end, and kills what is left after `grace_s`."""
        if self._guard.returncode is not None:
            return
        try:
            os.killpg(self._guard.pid, signal.SIGTERM)
            os.killpg(self._guard.pid, signal.SIGCONT)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(grace_s):
                    await self.wait()
                    while _has_followers(self._guard.pid):  # vLLM's are still freeing their shared memory.
                        await asyncio.sleep(0.05)
        finally:
            _end_group(self._guard)
        await self.wait()


def _has_followers(leader: int) -> bool:
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, group = (path / "stat").read_bytes().rpartition(b")")[2].split()[:3] or (b"Z", b"", b"0")
            if int(group) == leader != int(path.name) and state != b"Z":
                return True
    return False


def _end_group(guard: subprocess.Popen[bytes]) -> None:
    # Until the guard is reaped, its id cannot pass to another process or group.
    if guard.returncode is None:
        os.killpg(guard.pid, signal.SIGKILL)
        guard.communicate()
