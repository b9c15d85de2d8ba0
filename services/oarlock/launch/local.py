"""Runs a job's services on this machine, for as long as the job lasts."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, TextIO

from oarlock.launch import roles
from oarlock.launch.placement import place
from oarlock.run_folder import RunFolder
from oarlock_common import devices
from oarlock_common.children import Child
from oarlock_common.cluster import announced
from oarlock_common.errors import OarlockError
from oarlock_common.service import ServiceOptions
from oarlock_common.settings import JobSettings
from oarlock_common.tasks import all_of, first_of, stop_signal


@dataclass(frozen=True)
class _Worker:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


async def run_locally(settings: JobSettings, allow_changes: bool, stdout: TextIO | None = None) -> int:
    """Returns the exit status. The orchestrator shares this process's output, and reports the job's progress."""
    folder = RunFolder(Path(settings.output_dir))
    workers = list(_workers(settings))
    command = roles.orchestrator_command(ServiceOptions(id="orchestrator"), settings, allow_changes)
    stopped = stop_signal()
    orchestrator = await Child.start("The orchestrator", command, stdout=stdout)
    children: list[Child] = []
    try:
        status = await first_of(stopped, orchestrator.wait(), _run_workers(folder, orchestrator, workers, children))
        if status < 0:
            raise OarlockError(f"{await orchestrator.obituary()}. Run the same command to resume.")
        return status
    finally:
        # The orchestrator goes first, so that it does not take the others' end for a failure.
        await orchestrator.stop()
        await all_of(child.stop(grace_s=10) for child in children)


async def _run_workers(
    folder: RunFolder, orchestrator: Child, workers: list[_Worker], children: list[Child]
) -> NoReturn:
    # Until this orchestrator has announced itself, the folder and its logs may be another run's.
    while (entry := announced(folder.root)) is None or entry[1] != orchestrator.pid:
        await asyncio.sleep(0.05)
    for worker in workers:
        with folder.log(worker.name).open("ab") as log:
            children.append(await Child.start(worker.name, worker.command, worker.environment, stdout=log, stderr=log))
    news = await first_of(*(child.obituary() for child in children))
    raise OarlockError(f"{news}. Its log is in {folder.log('').parent}. Run the same command to resume.")


def _workers(settings: JobSettings) -> Iterator[_Worker]:
    def worker(role: str, index: int, gpus: list[str]) -> _Worker:
        options = ServiceOptions(id=f"{role}-{index}", cluster=settings.output_dir)
        return _Worker(options.id, roles.worker_command(role, options), devices.visibility(gpus) if gpus else {})

    rollout, needed = settings.rollout, settings.services_needed()
    learner_gpus: list[str] = []
    replica_gpus: list[list[str]] = [[]] * needed["rollout"]
    if gpus := [device.id for device in devices.detect() if device.kind == "cuda"]:
        learner_gpus, replica_gpus = place(
            gpus, settings.learner.ranks, needed["rollout"], rollout.tensor_parallel_size
        )
    yield worker("learner", 0, learner_gpus)
    for index, own in enumerate(replica_gpus):
        yield worker("rollout", index, own)
    for index in range(needed["reward"]):
        yield worker("reward", index, [])
