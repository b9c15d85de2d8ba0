"""Runs services on this machine: starts them, starts them again when they die or freeze, and follows `scale`."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TextIO

from oarlock.launch import roles
from oarlock.launch.placement import Layout
from oarlock.orchestrator.options import OrchestratorOptions
from oarlock_common import rpc, trust
from oarlock_common.children import ORPHAN_S, Child
from oarlock_common.cluster import Announcement, announced
from oarlock_common.errors import OarlockError
from oarlock_common.files import writing
from oarlock_common.service import ServiceOptions
from oarlock_common.tasks import StopSignals, all_of, first_of
from oarlock_protos.v1.orchestrator_pb2 import StatusReply, StatusRequest
from oarlock_protos.v1.orchestrator_pb2_grpc import OrchestratorStub

log = logging.getLogger(__name__)

_POLL_S, _ANSWER_S = 0.5, 2.0
# A service that lived this long is started again at once. After each shorter life the wait doubles.
_SETTLED_S = 20
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.25, 30
_MAX_FALSE_STARTS = 5
_SLOWEST_START_S = 120
_FROZEN_ORCHESTRATOR_LEASES = 10


@dataclass
class _Slot:
    """A place for one service, and the process that now fills it."""

    name: str
    child: Child | None = None
    started: float = 0
    short_lives: int = 0
    not_before: float = 0
    heard_from: bool = False  # Some process in it has got as far as serving.
    absent_s: float = 0  # For which the orchestrator has not known of it.
    draining: bool = False

    async def bury(self) -> str:
        """Clears up after a child that has ended, sets the wait before the next, and says what happened."""
        child, self.child = self.child, None
        assert child
        await child.stop(grace_s=0)
        self.short_lives = self.short_lives + 1 if time.monotonic() - self.started < _SETTLED_S else 0
        wait_s = min(_LONGEST_WAIT_S, _FIRST_WAIT_S * (2 ** min(self.short_lives, 10) - 1))
        self.not_before = time.monotonic() + wait_s
        return f"{await child.obituary()}. It is started again{f' in {wait_s:g} s' if wait_s else ''}."


class Supervisor:
    def __init__(
        self, options: OrchestratorOptions, layout: Layout, log_mb: float, stdout: TextIO | None = None
    ) -> None:
        """The orchestrator of a single job shares this process's output. Every other service has a log."""
        self._options = options.model_copy(update={"id": "orchestrator", "supervised": True})
        self._layout, self._log_bytes, self._stdout, self._home = layout, log_mb * 1e6, stdout, options.home
        self._lease_s = options.job.timeouts.lease_s if options.job else options.lease_s
        self._orchestrator = _Slot("The orchestrator")
        self._workers: dict[tuple[str, int], _Slot] = {}
        self._orphans_end = 0.0  # When the engines of the last worker that was killed will have gone too.
        self._counts: dict[str, int] = {}  # Empty until the orchestrator has been heard from.

    async def run(self) -> int:
        """Returns the orchestrator's exit status."""
        for role, count in self._layout.counts.items():
            if count:
                roles.require_libraries(role)
        self._signals = StopSignals()
        try:
            return await first_of(self._keep_orchestrator(), self._keep_workers(), self._watch(), self._pass_signals())
        finally:
            # The orchestrator goes first, so that it does not take the others' end for a failure.
            for slots in ([self._orchestrator], self._workers.values()):
                await all_of(_end(slot.child) for slot in slots if slot.child)
            await asyncio.sleep(self._orphans_end - time.monotonic())

    async def _pass_signals(self) -> int:
        await self._signals.wait()
        if not self._signals.urgent.is_set() and (child := self._orchestrator.child):
            child.signal(signal.SIGTERM)
            await self._signals.urgent.wait()
        return self._signals.status

    async def _keep_orchestrator(self) -> int:
        slot = self._orchestrator
        while True:
            command = roles.orchestrator_command(self._options)
            child = await self._start(slot, command, {}, None if self._options.job else "orchestrator")
            status = await child.wait()
            self._find_orchestrator()
            if status == 0 or (status > 0 and (self._options.job or not slot.heard_from)):
                return status and (self._signals.status or status)
            if self._signals.asked.is_set():
                return self._signals.status
            news = await slot.bury()
            if not slot.heard_from and slot.short_lives >= _MAX_FALSE_STARTS:
                raise OarlockError(f"{await child.obituary()}, each time before it could serve.")
            log.warning("%s", news)
            await asyncio.sleep(slot.not_before - time.monotonic())

    def _find_orchestrator(self) -> Announcement | None:
        """Until this orchestrator has announced itself, the folder and its logs may be another run's."""
        slot, entry = self._orchestrator, announced(self._home)
        if not (entry and slot.child and entry.pid == slot.child.pid):
            return None
        slot.heard_from = True
        # A standing cluster's address is known to its users, so it stays.
        ports = {"port": int(entry.address.rpartition(":")[2]), "metrics_port": entry.metrics_port}
        self._options = self._options.model_copy(update={"restarted": True} if self._options.job else ports)
        return entry

    async def _watch(self) -> NoReturn:
        credentials = trust.credentials()
        while True:
            while not (entry := self._find_orchestrator()):
                await asyncio.sleep(0.05)
            child, silent_s = self._orchestrator.child, 0.0
            async with rpc.channel(entry.address, credentials) as channel:
                while child and not child.has_ended:
                    silent_s += _ANSWER_S + _POLL_S  # Not by the clock, which runs on while the machine is paused.
                    with contextlib.suppress(OarlockError):
                        asking = OrchestratorStub(channel).Status(
                            StatusRequest(), metadata=rpc.bearer(credentials), wait_for_ready=True
                        )
                        self._note(await rpc.call(asking, timeout_s=_ANSWER_S))
                        silent_s = 0
                    if silent_s > _FROZEN_ORCHESTRATOR_LEASES * self._lease_s:
                        log.warning("The orchestrator has stopped answering, and is killed.")
                        child.signal(signal.SIGKILL)
                    await asyncio.to_thread(self._rotate_logs)
                    await asyncio.sleep(_POLL_S)
            await asyncio.sleep(0.05)

    def _note(self, report: StatusReply) -> None:
        self._counts = {**self._layout.counts, **report.replicas}
        states = {(service.id, service.pid): service.state for service in report.services}
        for slot in self._workers.values():
            if not slot.child or slot.child.has_ended:
                continue
            state = states.get((slot.name, slot.child.pid))
            slot.heard_from, slot.absent_s = slot.heard_from or bool(state), 0 if state else slot.absent_s + _POLL_S
            if state == "lost" or slot.absent_s > max(_SLOWEST_START_S, 2 * self._lease_s):
                log.warning("%s has stopped answering, and is killed.", slot.name)
                slot.child.signal(signal.SIGKILL)

    async def _keep_workers(self) -> NoReturn:
        while True:
            for role, count in self._counts.items():
                for index in range(count):
                    self._workers.setdefault((role, index), _Slot(f"{role}-{index}"))
            for (role, index), slot in list(self._workers.items()):
                await self._tend(slot, role, index)
            await asyncio.sleep(0.1)

    async def _tend(self, slot: _Slot, role: str, index: int) -> None:
        wanted = index < self._counts[role] and not self._signals.asked.is_set()
        if (child := slot.child) and child.has_ended:
            if await child.wait() < 0:
                self._orphans_end = time.monotonic() + ORPHAN_S + 0.5
            news = await slot.bury()
            if not slot.heard_from and slot.short_lives >= _MAX_FALSE_STARTS and self._options.job:
                raise OarlockError(f"{await child.obituary()}, each time before it could serve. See {self._logs}.")
            if wanted and not slot.draining:
                log.warning("%s", news)
        elif child and index >= self._counts[role] and not slot.draining:
            slot.draining = True
            child.signal(signal.SIGTERM)
        elif not child and index >= self._counts[role]:
            del self._workers[role, index]
        elif not child and wanted and time.monotonic() >= slot.not_before:
            own = self._options
            options = ServiceOptions(id=slot.name, cluster=str(self._home), host=own.host, insecure=own.insecure)
            await self._start(
                slot, roles.worker_command(role, options), self._layout.environment(role, index), slot.name
            )

    @property
    def _logs(self) -> Path:
        return self._home / "logs"

    async def _start(self, slot: _Slot, command: list[str], environment: dict[str, str], log_name: str | None) -> Child:
        with contextlib.ExitStack() as held:
            streams: dict[str, Any] = {"stdout": self._stdout}
            if log_name:
                with writing(self._logs):
                    file = held.enter_context((self._logs / f"{log_name}.log").open("ab"))
                streams = {"stdout": file, "stderr": file}
            slot.child = await Child.start(slot.name, command, environment, **streams)
        slot.started, slot.absent_s, slot.draining = time.monotonic(), 0, False
        return slot.child

    def _rotate_logs(self) -> None:
        """By copying, since the services and their engines hold the files open."""
        for path in self._logs.glob("*.log"):
            with contextlib.suppress(OSError):
                rotates_itself = self._options.job and path.stem == "orchestrator"
                if not rotates_itself and path.stat().st_size > self._log_bytes:
                    shutil.copyfile(path, path.with_suffix(".log.1"))
                    os.truncate(path, 0)


async def _end(child: Child) -> None:
    child.signal(signal.SIGINT)
    await child.stop(grace_s=15)
