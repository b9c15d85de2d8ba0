"""The supervisor: it restarts an orchestrator that dies or freezes, and keeps the other services at their counts."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import time
from collections.abc import Mapping
from typing import Any, NoReturn, Protocol, TextIO, TypeVar

from oarlock.launch import roles
from oarlock.launch.autoscale import Autoscaler
from oarlock.launch.cluster_file import ClusterSettings
from oarlock.launch.slots import Slot
from oarlock.orchestrator.options import OrchestratorOptions
from oarlock_common.errors import OarlockError
from oarlock_common.serving import rpc, trust
from oarlock_common.serving.cluster import Announcement, announced
from oarlock_common.serving.network import free_port
from oarlock_common.tasks import StopSignals, first_of
from oarlock_protos.v1.orchestrator_pb2 import ScaleRequest, StatusReply, StatusRequest
from oarlock_protos.v1.orchestrator_pb2_grpc import OrchestratorStub

log = logging.getLogger(__name__)

POLL_S = 0.5
_ANSWER_S = 2.0
_FROZEN_ORCHESTRATOR_LEASES = 10
_Ported = TypeVar("_Ported", ClusterSettings, OrchestratorOptions)


def with_ports(options: _Ported) -> _Ported:
    """Returns `options` with a free port in place of each 0, so that a standing cluster keeps its address."""
    unset = [name for name in ("port", "metrics_port") if not getattr(options, name)]
    return options.model_copy(update={name: free_port(options.host) for name in unset})


class Workers(Protocol):
    """A launcher of the services other than the orchestrator, on this machine or on Ray."""

    counts: Mapping[str, int]  # By role, before any `scale`.

    def note(self, wanted: Mapping[str, int], report: StatusReply) -> None:
        """Takes the wanted counts and the latest status. Called every POLL_S, while the orchestrator answers."""

    async def keep(self, ending: asyncio.Event) -> NoReturn:
        """Keeps the wanted numbers running, but starts none once `ending` is set."""

    async def close(self, for_good: bool) -> None:
        """Shuts down. `for_good` is false if a signal ended the supervisor."""


class Supervisor:
    def __init__(
        self,
        options: OrchestratorOptions,
        workers: Workers,
        log_mb: float,
        stdout: TextIO | None = None,
        autoscaler: Autoscaler | None = None,
    ) -> None:
        """Sets up logging: a single job's orchestrator shares this process's output; other services get log files."""
        options = options if options.job else with_ports(options)
        self._options = options.model_copy(update={"id": "orchestrator", "supervised": True})
        self._workers = workers
        self._autoscaler = autoscaler
        self._stdout = stdout
        self._home = options.home
        self._logs = options.home / "logs"
        self._log_bytes = log_mb * 1e6
        self._orchestrator = Slot("The orchestrator")
        self._credentials = trust.credentials()

    @property
    def was_interrupted(self) -> bool:
        return self._signals.asked.is_set()

    async def run(self) -> int:
        """Supervises the services until the orchestrator finishes, and returns its exit status."""
        self._signals = StopSignals()
        try:
            workers = self._workers.keep(self._signals.asked)
            return await first_of(self._keep_orchestrator(), workers, self._watch(), self._pass_signals())
        finally:
            # The orchestrator goes first, so that it does not take the others' end for a failure.
            await self._orchestrator.end()
            await self._workers.close(for_good=not self.was_interrupted)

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
            child = await slot.start(
                command, {}, None if self._options.job else self._logs / "orchestrator.log", self._stdout
            )
            status = await child.wait()
            self._find_orchestrator()
            if status == 0 or (status > 0 and (self._options.job or not slot.heard_from)):
                return status and (self._signals.status or status)
            if self._signals.asked.is_set():
                return self._signals.status
            news = await slot.reap()
            if slot.is_hopeless:
                raise OarlockError(f"{await child.exit_reason()}, each time before it could serve.")
            log.warning("%s", news)
            await asyncio.sleep(slot.not_before - time.monotonic())

    def _find_orchestrator(self) -> Announcement | None:
        """Returns the current orchestrator's announcement, or None if it has not written one yet.

        Until it has, the folder and its logs may be another run's.
        """
        slot = self._orchestrator
        entry = announced(self._home)
        if not (entry and slot.child and entry.pid == slot.child.pid):
            return None
        slot.heard_from = True
        if self._options.job:
            self._options = self._options.model_copy(update={"restarted": True})
        return entry

    async def _watch(self) -> NoReturn:
        while True:
            while not (entry := self._find_orchestrator()):
                await asyncio.sleep(0.05)
            child = self._orchestrator.child
            silent_s = 0.0
            async with rpc.channel(entry.address, self._credentials) as channel:
                while child and not child.has_ended:
                    silent_s += _ANSWER_S + POLL_S  # Not by the clock, which runs on while the machine is paused.
                    with contextlib.suppress(OarlockError):
                        await self._follow(OrchestratorStub(channel))
                        silent_s = 0
                    if silent_s > _FROZEN_ORCHESTRATOR_LEASES * self._options.lease:
                        log.warning("The orchestrator has stopped answering, and is killed.")
                        child.signal(signal.SIGKILL)
                    await asyncio.to_thread(self._rotate_logs)
                    await asyncio.sleep(POLL_S)
            await asyncio.sleep(0.05)

    async def _follow(self, stub: Any) -> None:
        calling = {"metadata": rpc.bearer(self._credentials), "wait_for_ready": True}
        report = await rpc.call(stub.Status(StatusRequest(), **calling), timeout_s=_ANSWER_S)
        wanted = {**self._workers.counts, **report.replicas}
        self._workers.note(wanted, report)
        now = wanted["rollout"]
        if self._autoscaler and (count := self._autoscaler.decide(now, report)) != now:
            log.info("Scaling from %d to %d rollout replica(s).", now, count)
            await rpc.call(stub.Scale(ScaleRequest(role="rollout", count=count), **calling), timeout_s=_ANSWER_S)

    def _rotate_logs(self) -> None:
        """Rotates large logs by copying and truncating, since the services and their engines hold the files open."""
        for path in self._logs.glob("*.log"):
            with contextlib.suppress(OSError):
                rotates_itself = self._options.job and path.stem == "orchestrator"
                if not rotates_itself and path.stat().st_size > self._log_bytes:
                    shutil.copyfile(path, path.with_suffix(".log.1"))
                    os.truncate(path, 0)
