"""The services that have registered, their leases, and which job holds each."""

import asyncio
import contextlib
import itertools
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass

from oarlock.orchestrator.workers.remote import STUBS, Remote
from oarlock_common.errors import InputError, RefusedError, UnavailableError
from oarlock_common.serving.trust import Credentials
from oarlock_common.serving.worker import renewal_s
from oarlock_protos.v1.orchestrator_pb2 import ServiceInfo, Term

MAX_SERVICES = 4096
TICK_S = 0.1
_FORGOTTEN_AFTER_LEASES = 20


class RunningClock:
    """A monotonic clock that counts only while this process runs, so that time spent suspended expires no lease."""

    _LONGEST_GAP_S = 0.5

    def __init__(self) -> None:
        self._total = 0.0
        self._read = time.monotonic()

    def __call__(self) -> float:
        now = time.monotonic()
        self._total = self._total + min(now - self._read, self._LONGEST_GAP_S)
        self._read = now
        return self._total


@dataclass
class _Entry:
    info: ServiceInfo
    renewed: float
    holder: Remote | None = None
    # After a failure it must renew later than this to be used again, since it may be dead within its lease.
    rests_until: float = -1.0
    note: str = ""


class Registry:
    def __init__(
        self,
        term: Term,
        lease_s: float,
        credentials: Credentials | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.term = term
        self.lease_s = lease_s
        self._credentials = credentials
        self.clock = clock or RunningClock()
        self.active_jobs: set[str] = set()
        self.weights: dict[str, dict[str, int]] = defaultdict(dict)  # By role, each job's weight in `shares`.
        self._entries: dict[str, _Entry] = {}
        self._claims = itertools.count(1)
        self._device_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def renew(self, info: ServiceInfo) -> bool:
        """Registers a service or renews its lease. Returns whether it should keep the job that it has loaded."""
        if info.role not in STUBS or not info.id or not info.address:
            raise InputError("A service needs an id, an address, and the role learner, rollout or reward.")
        entry = self._entries.get(info.id)
        if entry and entry.info.instance != info.instance:
            if entry.info.address != info.address and self._silence(entry) < 2 * renewal_s(self.lease_s):
                raise RefusedError(
                    f"The id {info.id} is held by the service at {entry.info.address}. Use another --id."
                )
            self._remove(entry, "was restarted")
        elif not entry and len(self._entries) >= MAX_SERVICES:
            raise RefusedError(f"The registry is full, at {MAX_SERVICES} services.")
        entry = self._entries.setdefault(info.id, _Entry(info, 0))
        entry.info = info
        entry.renewed = self.clock()
        if info.state == "stopped":
            self._remove(entry, "was stopped")
        elif holder := entry.holder:
            if info.draining:
                holder.leaving.set()
            # A call under way will bring the error itself, with its kind.
            if info.state == "failed" and info.claim == holder.claim and not holder.is_called:
                holder.lose(UnavailableError(f"{info.id}: {info.problem}"))
        if info.leader:
            leader = self._entries.get(info.leader)
            if info.draining and info.job and leader and leader.holder:  # Its learner saves, and loads without it.
                leader.holder.leaving.set()
            return not info.job or bool(leader and leader.holder) or info.job in self.active_jobs
        return not info.job or bool(entry.holder) or self._may_be_taken_back(info)

    def _may_be_taken_back(self, info: ServiceInfo) -> bool:
        """Whether a service's job may claim it again, as after a network partition or an orchestrator restart."""
        if info.draining or info.job not in self.active_jobs:
            return False
        return info.job not in self.weights[info.role] or self.shortfall(info.job, info.role) > 0

    def _remove(self, entry: _Entry, why: str) -> None:
        del self._entries[entry.info.id]
        if entry.holder:
            entry.holder.lose(UnavailableError(f"{entry.info.id} {why}."))

    def expire(self) -> None:
        """Expires the leases of silent services. Call it every TICK_S."""
        self.clock()
        for entry in list(self._entries.values()):
            if self._silence(entry) > _FORGOTTEN_AFTER_LEASES * self.lease_s:
                self._remove(entry, "has gone")
            elif entry.holder and not self._is_live(entry):
                entry.holder.lose(UnavailableError(f"{entry.info.id} has been silent for {self.lease_s:g} s."))

    def _silence(self, entry: _Entry) -> float:
        return self.clock() - entry.renewed

    def _is_live(self, entry: _Entry) -> bool:
        return self._silence(entry) < self.lease_s

    def everyone(self) -> list[ServiceInfo]:
        services = []
        for _, entry in sorted(self._entries.items()):
            services.append(shown := ServiceInfo())
            shown.CopyFrom(entry.info)
            shown.problem = (entry.holder.note if entry.holder else entry.note) or shown.problem
            if not self._is_live(entry):
                shown.state = "lost"
            elif shown.draining:
                shown.state = "draining"
        return services

    def _usable(self, role: str) -> list[_Entry]:
        entries = (entry for entry in self._entries.values() if entry.info.role == role and not entry.info.leader)
        return [e for e in entries if self._is_live(e) and not e.info.draining and e.info.term == self.term]

    def usable(self, role: str) -> list[ServiceInfo]:
        """Returns the live services of a role that are not draining, whether a job holds them or not."""
        return [entry.info for entry in self._usable(role)]

    def shortfall(self, job_id: str, role: str) -> int:
        """Returns how many more services of a role the job may take. Negative if it should give some up."""
        entries = self._usable(role)
        held = defaultdict[str, int](int)
        for entry in entries:
            if entry.holder and not entry.holder.leaving.is_set():
                held[entry.holder.job_id] += 1
        if role == "learner":
            return 1 - held[job_id]
        weights = dict(sorted(self.weights[role].items(), key=lambda item: not held[item[0]]))
        return shares(len(entries), weights)[job_id] - held[job_id]

    def take(self, job_id: str, role: str, devices: int = 1) -> Remote | None:
        """Claims a free service for the job, or returns None.

        It prefers one that still has the job's engine loaded, and then one with `devices` accelerators.
        """
        free = [
            entry
            for entry in self._usable(role)
            if not entry.holder and entry.renewed > entry.rests_until
            if entry.info.job == job_id or entry.info.job not in self.active_jobs
        ]
        if not free:
            return None
        entry = max(free, key=lambda e: (e.info.job == job_id, min(len(e.info.devices), devices)))
        entry.holder = Remote(entry.info, job_id, next(self._claims), self._credentials)
        return entry.holder

    async def give_back(self, remote: Remote, backoff_s: float = 0) -> None:
        failed = remote.lost.is_set()
        try:
            await remote.close()
        finally:
            if (entry := self._entries.get(remote.name)) and entry.holder is remote:
                entry.holder = None
                entry.note = str(remote.error) if failed else ""
                if failed:
                    entry.rests_until = self.clock() + backoff_s
                else:
                    entry.info.job = ""

    @contextlib.asynccontextmanager
    async def load_lock(self, remote: Remote) -> AsyncIterator[None]:
        """Serializes loading among services on one GPU, since vLLM sizes its KV cache by how free memory falls."""
        async with contextlib.AsyncExitStack() as held:
            for device in sorted({device.id for device in remote.info.devices if device.kind != "cpu"}):
                await held.enter_async_context(self._device_locks[device])
            yield


def shares(total: int, weights: Mapping[str, int]) -> dict[str, int]:
    """Divides services among jobs: one each in order, and the rest in proportion to their weights."""
    given = dict.fromkeys(weights, 0)
    for _ in range(total):
        given[max(given, key=lambda job: weights[job] / (given[job] + 0.5) if given[job] else math.inf)] += 1
    return given
