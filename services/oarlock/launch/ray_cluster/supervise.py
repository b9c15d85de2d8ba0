"""The supervisor process on Ray's head node. It runs the orchestrator there, and the other services as actors."""

import asyncio
import contextlib
import json
import logging
import os
import sys
import time
from pathlib import Path

import ray

from oarlock.launch.ray_cluster.plan import RUNTIME_ENV, SUPERVISOR, Plan, Record, namespace
from oarlock.launch.ray_cluster.workers import RayWorkers
from oarlock.launch.supervisor import Supervisor
from oarlock.orchestrator.options import ORCHESTRATOR_LOCK
from oarlock_common.errors import OarlockError
from oarlock_common.files import Lock
from oarlock_common.process.children import ORPHAN_S
from oarlock_common.serving.service import PlainHandler, run_process

log = logging.getLogger(__name__)


async def _after_the_last_orchestrator(home: Path) -> None:
    """Waits for the previous orchestrator's lock. If its supervisor was killed, it lives a few seconds longer."""
    deadline = time.monotonic() + 3 * ORPHAN_S
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return Lock(home / "state" / ORCHESTRATOR_LOCK).close()
        await asyncio.sleep(0.1)


async def supervise(plan: Plan) -> int:
    home = plan.orchestrator.home
    host = os.environ["OARLOCK_HOST"]
    runtime_env = json.loads(os.environ.pop(RUNTIME_ENV))
    record = Record(home)
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    ray.init(plan.gcs_address, namespace=namespace(home), runtime_env=runtime_env, _node_ip_address=host, **quiet)
    options = plan.orchestrator.model_copy(update={"host": host})
    await _after_the_last_orchestrator(home)
    with record.results.open("w") as results:
        supervisor = Supervisor(options, RayWorkers(plan), plan.cluster.log_mb, results, plan.cluster.autoscaler())
        try:
            status = await supervisor.run()
        except OarlockError as error:
            log.error("%s", error)
            status = error.exit_status
    if not supervisor.was_interrupted:
        record.end(status)
        ray.kill(ray.get_actor(SUPERVISOR), no_restart=True)
    return status


if __name__ == "__main__":
    given = Plan.model_validate_json(sys.argv[1])
    run_process(lambda: supervise(given), PlainHandler() if given.orchestrator.job else None)
