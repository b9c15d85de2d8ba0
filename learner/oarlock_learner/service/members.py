"""Clients for a learner's other nodes and auxiliary models, which its first node finds in the service registry."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from grpc_health.v1 import health_pb2, health_pb2_grpc

from oarlock_common.errors import OarlockError, UnavailableError
from oarlock_common.serving import rpc
from oarlock_common.serving.network import free_port, reachable_address
from oarlock_common.serving.trust import Credentials
from oarlock_common.serving.worker import WorkerService
from oarlock_common.tasks import first_of
from oarlock_learner.service.shared_batch import for_another_machine
from oarlock_protos.v1.common_pb2 import UnloadRequest
from oarlock_protos.v1.learner_pb2 import GangPlace, LoadLearnerRequest
from oarlock_protos.v1.learner_pb2_grpc import LearnerStub
from oarlock_protos.v1.orchestrator_pb2 import ServiceInfo

T = TypeVar("T")

_PING_S = 1.0
_SILENT_PINGS = 15


class Member:
    """A client for another of the learner's services, which the rank group treats as one more rank.

    It also serves as its `stub`. The service relays each call to all of its node's ranks.
    """

    def __init__(self, info: ServiceInfo, job_id: str, place: GangPlace, credentials: Credentials | None) -> None:
        self.stub = self
        self._name = info.id
        self._job_id = job_id
        self._place = place
        self.ranks = range(place.first_rank, place.first_rank + place.ranks)
        self._channel = rpc.channel(info.address, credentials)
        self._metadata = (*rpc.bearer(credentials), ("oarlock-instance", info.instance))

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def start(request: Any) -> Any:
            sent = for_another_machine(request) if isinstance(request, Iterator) else request
            return getattr(LearnerStub(self._channel), method)(sent, metadata=self._metadata)

        return start

    def Load(self, request: LoadLearnerRequest, **_: Any) -> Any:
        placed = LoadLearnerRequest(place=self._place)
        placed.MergeFrom(request)
        return LearnerStub(self._channel).Load(placed, metadata=self._metadata)

    async def call(self, pending: Awaitable[T]) -> T:
        """Awaits a call while health-checking the service, since a machine that vanishes closes no connection."""
        return await first_of(rpc.call(pending, self._name), self._silence(must_be_sound=False))

    async def watch(self, stall_s: float) -> NoReturn:
        await self._silence(must_be_sound=True)

    async def health(self) -> int | None:
        request = health_pb2.HealthCheckRequest(service="oarlock.v1.Learner")
        with contextlib.suppress(OarlockError):
            asking = health_pb2_grpc.HealthStub(self._channel).Check(request, metadata=self._metadata)
            return (await rpc.call(asking, timeout_s=_PING_S)).status
        return None

    async def _silence(self, must_be_sound: bool) -> NoReturn:
        missed = 0
        while missed < _SILENT_PINGS:
            await asyncio.sleep(_PING_S)
            status = await self.health()
            if must_be_sound and status == health_pb2.HealthCheckResponse.NOT_SERVING:
                raise UnavailableError(f"{self._name} has lost a rank.")
            missed = 0 if status else missed + 1
        raise UnavailableError(f"{self._name} has stopped answering.")

    async def stop(self) -> None:
        with contextlib.suppress(OarlockError):  # The orchestrator tells it to unload in any case.
            await rpc.call(self.Unload(UnloadRequest(job_id=self._job_id)), timeout_s=_PING_S)
        await self.close()

    async def close(self) -> None:
        await self._channel.close()


def places(counts: Sequence[int], host: str) -> list[GangPlace]:
    """Returns each node's place in the rank group (`GangPlace`), given the number of ranks on each node."""
    address = reachable_address(host) if len(counts) > 1 else ""
    store = address and f"tcp://{address}:{free_port(address)}"
    return [
        GangPlace(first_rank=sum(counts[:node]), ranks=count, world_size=sum(counts), store=store)
        for node, count in enumerate(counts)
    ]


async def gather(leader: WorkerService, job_id: str, wanted: Sequence[GangPlace], register_s: float) -> list[Member]:
    """Returns one live member service for each wanted place, waiting up to `register_s` for them to register.

    Each must answer a health check, since a service that has died stays in the registry for a while.
    """
    deadline = time.monotonic() + register_s
    while wanted:
        listed = [info for info in await leader.registered() if info.leader == leader.info.id and not info.draining]
        listed.sort(key=lambda info: len(info.devices))
        found: dict[int, Member] = {}
        for index, place in enumerate(wanted):
            for info in [each for each in listed if each.devices[0].kind == "cpu" or len(each.devices) >= place.ranks]:
                listed.remove(info)
                if await (member := Member(info, job_id, place, leader.credentials)).health():
                    found[index] = member
                    break
                await member.close()
        leader.info.problem = ""
        if len(found) == len(wanted):
            return list(found.values())
        leader.info.problem = (
            f"It waits for {len(wanted) - len(found)} more of its nodes, or auxiliary models' services."
        )
        for member in found.values():
            await member.close()
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"{leader.info.problem} They did not come in {register_s:g} s (timeouts.register_s)."
            )
        await asyncio.sleep(_PING_S)
    return []
