"""The services that have registered, and their leases."""

import asyncio
import time
from collections.abc import Callable

from oarlock_common.errors import InputError, OarlockError, RefusedError
from oarlock_protos.v1.orchestrator_pb2 import ServiceInfo

# Services renew every second. The lease is long because a busy machine can starve them for a while.
LEASE_S = 60.0


class Registry:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._entries: dict[str, tuple[ServiceInfo, float]] = {}

    def renew(self, info: ServiceInfo) -> bool:
        """Returns whether the service is new."""
        if info.role not in ("learner", "rollout", "reward") or not info.id or not info.address:
            raise InputError("A service needs an id, an address, and the role learner, rollout or reward.")
        known = self._entries.get(info.id)
        is_new = known is None or known[0].address != info.address
        if known and is_new and self._is_live(info.id):
            raise RefusedError(f"The id {info.id} is held by the service at {known[0].address}. Choose another --id.")
        self._entries[info.id] = (info, self._clock())
        return is_new

    def _is_live(self, service_id: str) -> bool:
        return self._clock() - self._entries[service_id][1] < LEASE_S

    def everyone(self) -> list[ServiceInfo]:
        services = []
        for service_id, (info, _) in sorted(self._entries.items()):
            services.append(ServiceInfo())
            services[-1].CopyFrom(info)
            if not self._is_live(service_id):
                services[-1].state = "lost"
        return services

    async def wait_for(self, role: str, count: int, timeout_s: float) -> list[ServiceInfo]:
        deadline = self._clock() + timeout_s
        while len(found := [s for s in self.everyone() if s.role == role and s.state != "lost"]) < count:
            if self._clock() > deadline:
                raise OarlockError(
                    f"The job needs {count} {role} service(s), and {len(found)} registered within timeouts.register_s "
                    f"({timeout_s:g} s). Start them with `oarlock service {role} --cluster ...`."
                )
            await asyncio.sleep(0.05)
        return found[:count]
