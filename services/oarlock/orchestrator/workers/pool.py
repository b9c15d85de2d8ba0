"""Base class for a job's pool of rollout or reward services.

Services are taken as they register, and given back when they fail or are drained.
"""

import asyncio
import logging
from collections import Counter
from typing import ClassVar, NoReturn

from oarlock.orchestrator.monitoring.activity import Activity
from oarlock.orchestrator.workers.registry import TICK_S, Registry
from oarlock.orchestrator.workers.remote import Remote
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import InputError, OarlockError
from oarlock_common.tasks import first_of

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_S = 60


class Pool:
    role: ClassVar[str]

    def __init__(self, registry: Registry, settings: JobSettings, activity: Activity) -> None:
        self._registry = registry
        self._settings = settings
        self._activity = activity
        self._members: dict[Remote, asyncio.Task[None]] = {}
        self._healthy: set[Remote] = set()
        self._failed_starts: Counter[str] = Counter()  # In a row, by service.
        self._fatal: asyncio.Future[OarlockError] = asyncio.get_running_loop().create_future()

    async def serve_with(self, remote: Remote) -> None:
        """Loads the service, calls `mark_healthy`, and gives it work until it has drained."""
        raise NotImplementedError

    def tick(self) -> None:
        """Called every TICK_S."""

    def mark_healthy(self, remote: Remote) -> None:
        """Marks a service as able to run this job, and clears its failed starts."""
        self._healthy.add(remote)
        del self._failed_starts[remote.name]

    def failures(self, name: str) -> int:
        """Counts the failures that stand against a service. The job gives up on it at `recovery.attempts`."""
        return self._failed_starts[name]

    def fatal_error(self, error: OarlockError) -> OarlockError:
        """Returns the job's error, when its last service has failed once too often with `error`."""
        attempts = self._settings.recovery.attempts
        summary = OarlockError(f"No {self.role} replica could start on the job, in {attempts} tries. {error}")
        return error if isinstance(error, InputError) else summary

    async def run(self) -> NoReturn:
        """Maintains the pool for as long as the job lasts. Raises when the job cannot go on."""
        registry = self._registry
        job_id = self._activity.job_id
        registry.weights[self.role][job_id] = self._settings.services_needed()[self.role]
        try:
            last_had_one = registry.clock()
            while not self._fatal.done():
                self._adjust()
                self.tick()
                self._activity.hold(self.role, "" if self._members else f"a {self.role} replica: none is available")
                if self._members:
                    last_had_one = registry.clock()
                elif registry.clock() - last_had_one > self._settings.timeouts.register_s:
                    raise none_came(self.role, self._settings)
                await asyncio.sleep(TICK_S)
            raise self._fatal.result()
        finally:
            del registry.weights[self.role][job_id]
            members = list(self._members.values())
            for task in members:
                task.cancel()
            await asyncio.gather(*members, return_exceptions=True)

    def _adjust(self) -> None:
        for remote, task in list(self._members.items()):
            if task.done():
                del self._members[remote]
                task.result()
        shortfall = self._registry.shortfall(self._activity.job_id, self.role)
        staying = [remote for remote in self._members if remote.is_staying]
        for remote in staying[len(staying) + shortfall :]:
            remote.leaving.set()
        while shortfall > 0 and (taken := self._registry.take(self._activity.job_id, self.role)):
            self._members[taken], shortfall = asyncio.create_task(self._keep(taken)), shortfall - 1

    async def _keep(self, remote: Remote) -> None:
        backoff_s = 0.0
        try:
            try:
                await first_of(remote.lost.wait(), self.serve_with(remote))
            except OarlockError as error:
                remote.lose(error)
            if remote.lost.is_set():
                backoff_s = self._note_failure(remote)
            else:
                log.info("%s has finished its work and leaves the job.", remote.name)
        finally:
            self._healthy.discard(remote)
            await self._registry.give_back(remote, backoff_s)

    def _note_failure(self, remote: Remote) -> float:
        """Records a service's failure, and returns the backoff in seconds before it is used again."""
        error = remote.error
        attempts = self._settings.recovery.attempts
        if remote not in self._healthy:
            self._failed_starts[remote.name] += attempts if isinstance(error, InputError) else 1
        failures = self.failures(remote.name)
        others = [r for r in self._members if not r.lost.is_set() and self.failures(r.name) < attempts]
        if failures < attempts or others:
            log.warning("%s gets no more work; %d replica(s) remain. %s", remote.name, len(others), error)
        elif not self._fatal.done():
            self._fatal.set_result(self.fatal_error(error))
        return min(_LONGEST_BACKOFF_S, 2 ** min(failures, 10) - 1)


def none_came(role: str, settings: JobSettings) -> OarlockError:
    return OarlockError(
        f"The job has had no {role} service for timeouts.register_s ({settings.timeouts.register_s:g} s). Start one, "
        f"with `oarlock service {role}` if nothing supervises them, and resume the job."
    )
