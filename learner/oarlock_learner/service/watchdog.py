"""A watchdog that fails the learner's work when it stops making progress, however long the work takes."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

from oarlock_common.errors import DeadlineError
from oarlock_common.tasks import first_of
from oarlock_protos.v1.learner_pb2 import ProgressReply, ProgressRequest

T = TypeVar("T")
Read = Callable[[ProgressRequest], Awaitable[ProgressReply]]

# A process that is busy but finishes nothing, as in one long pass on a CPU, gets this many times the timeout.
BUSY_FACTOR = 24
_LONGEST_TICK_S = 5.0


async def guard(work: Awaitable[T], read: Read, progress_s: float, task: str, writes: bool = False) -> T:
    """Awaits `work`, or raises DeadlineError if `read` shows no progress for `progress_s`.

    `task` names the work in the error.
    """
    return await first_of(work, _watch(read, progress_s, task, writes))


async def _watch(read: Read, progress_s: float, task: str, writes: bool) -> NoReturn:
    # Time is counted in ticks, so that a pause of the whole machine is not taken for a hang.
    tick_s = min(_LONGEST_TICK_S, progress_s / 4)
    seen: dict[str, int] = {}
    fruitless_s = 0.0
    idle_s = 0.0
    while idle_s < progress_s and fruitless_s < BUSY_FACTOR * progress_s:
        await asyncio.sleep(tick_s)
        reading = await read(ProgressRequest(writing=writes))
        advanced = any(done != seen.get(process) for process, done in reading.done.items())
        seen.update(reading.done)
        fruitless_s = 0 if advanced else fruitless_s + tick_s
        idle_s = 0 if advanced or reading.busy else idle_s + tick_s
    await read(ProgressRequest(log_stacks=True))
    raise DeadlineError(
        f"No rank has made progress in {task} for {fruitless_s:g} s (timeouts.progress_s). A collective or a file "
        "system has probably hung; the learner's log shows where each rank stood."
    )
