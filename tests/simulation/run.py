"""Runs one schedule, and checks its history."""

import asyncio
import contextlib
import logging
import os
import tempfile
from pathlib import Path

from oarlock.tools.audit.records import Breach
from oarlock.tools.audit.run import audit
from oarlock_common.errors import describe
from tests.simulation import patches
from tests.simulation.checks import Checks
from tests.simulation.cluster import Cluster
from tests.simulation.processes import end_all
from tests.simulation.schedule import draw
from tests.simulation.world import World
from tests.support import virtual_time

_LIMIT_S = 900  # Of virtual time. A job with no fault takes about 10.
_TMPFS = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class SimulationFailure(AssertionError):
    """A guarantee was breached, or the job failed or never ended. Its cause is the error itself."""


def simulate(schedule, echo=None):
    """Returns the history. `echo` is given each event, and each line that the product logs."""
    with tempfile.TemporaryDirectory(prefix="oarlock-simulation-", dir=_TMPFS) as folder, _logging_to(echo):
        try:
            return virtual_time.run(_run(schedule, Path(folder, "run"), echo), patches.Loop)
        except Exception as error:
            if schedule == draw(schedule.seed):
                replay = f"python -m benchmarks.simulation --seed {schedule.seed}"
            else:
                replay = f"simulate({schedule}, echo=print)"
            raise SimulationFailure(f"Seed {schedule.seed}: {describe(error)}\nTo replay it: {replay}") from error


async def _run(schedule, folder, echo):
    world = World(schedule, folder, echo)
    cluster = Cluster(world)
    with patches.applied(world):
        try:
            async with asyncio.timeout(_LIMIT_S):
                await cluster.run(after_exit=lambda: _audit_stopped(world))
            Checks(world).run()
            audit(world.folder)
            return world.history
        except TimeoutError:
            raise Breach("G10", f"the job had not ended after {_LIMIT_S} s.") from None
        finally:
            world.history.close()
            await end_all(cluster.processes)


def _audit_stopped(world):
    if world.history.of("transaction"):  # Otherwise the run has not begun.
        audit(world.folder)


@contextlib.contextmanager
def _logging_to(echo):
    handler, root, disabled = logging.Handler(), logging.getLogger(), logging.root.manager.disable
    handler.emit = lambda record: record.name != "asyncio" and echo(f"{'':25} log: {handler.format(record)}")
    level = root.level
    root.addHandler(handler)
    root.setLevel(logging.INFO)
    logging.disable(logging.NOTSET if echo else logging.CRITICAL)
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.setLevel(level)
        logging.disable(disabled)
