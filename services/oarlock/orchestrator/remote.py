"""A registered service, as the orchestrator calls it."""

import contextlib
from typing import Any

from oarlock_common import rpc
from oarlock_common.errors import OarlockError
from oarlock_protos.v1.common_pb2 import UnloadRequest
from oarlock_protos.v1.orchestrator_pb2 import ServiceInfo


class Remote:
    def __init__(self, info: ServiceInfo, stub_class: Any, job_id: str) -> None:
        self.name, self.job_id = info.id, job_id
        self._channel = rpc.channel(info.address)
        self._stub = stub_class(self._channel)

    async def call(self, method: str, request: Any, timeout_s: float) -> Any:
        return await rpc.call(getattr(self._stub, method)(request, timeout=timeout_s), self.name)

    async def unload(self) -> None:
        """Frees the service for another job, if it is still there."""
        with contextlib.suppress(OarlockError):
            await self.call("Unload", UnloadRequest(job_id=self.job_id), timeout_s=15)
        await self._channel.close()
