"""The gRPC connection to a registered service, for as long as one job holds it."""

import asyncio
import contextlib
from typing import Any

from grpc_health.v1 import health_pb2, health_pb2_grpc

from oarlock_common.errors import DeadlineError, OarlockError, UnavailableError
from oarlock_common.serving import rpc
from oarlock_common.serving.trust import Credentials
from oarlock_common.serving.worker import fence
from oarlock_protos.v1.common_pb2 import UnloadRequest
from oarlock_protos.v1.learner_pb2_grpc import LearnerStub
from oarlock_protos.v1.orchestrator_pb2 import ServiceInfo
from oarlock_protos.v1.reward_pb2 import UnloadRewardRequest
from oarlock_protos.v1.reward_pb2_grpc import RewardStub
from oarlock_protos.v1.rollout_pb2_grpc import RolloutStub

STUBS: dict[str, Any] = {"learner": LearnerStub, "rollout": RolloutStub, "reward": RewardStub}
_UNLOAD_S = 15
_PING_S = 30
_MISSED_PINGS = 5


class Remote:
    def __init__(self, info: ServiceInfo, job_id: str, claim: int, credentials: Credentials | None) -> None:
        self.info = info
        self.name = info.id
        self.job_id = job_id
        self.claim = claim
        self.leaving = asyncio.Event()  # Set when draining: it finishes its work, and gets no more.
        self.lost = asyncio.Event()
        self.error = OarlockError()  # Why it is lost.
        self.note = ""  # For status.
        self._metadata = (*rpc.bearer(credentials), *fence(info, claim))
        self._channel = rpc.channel(info.address, credentials)
        self._stub = STUBS[info.role](self._channel)
        self._calls: set[Any] = set()
        self._pinger: asyncio.Task[None] | None = None

    @property
    def is_called(self) -> bool:
        return bool(self._calls)

    @property
    def is_staying(self) -> bool:
        """Whether the service may be given more work: it is neither draining nor lost."""
        return not (self.leaving.is_set() or self.lost.is_set())

    async def call(self, method: str, request: Any, timeout_s: float | None) -> Any:
        if self.lost.is_set():
            raise UnavailableError(str(self.error))
        if timeout_s is None and not self._pinger:
            self._pinger = asyncio.create_task(self._ping())
        self._calls.add(pending := getattr(self._stub, method)(request, metadata=self._metadata))
        try:
            return await rpc.call(pending, self.name, timeout_s)
        except UnavailableError:
            if self.lost.is_set():
                raise UnavailableError(str(self.error)) from None
            raise
        finally:
            self._calls.discard(pending)

    async def _ping(self) -> None:
        """Health-checks the connection, so that calls with no deadline end if it dies.

        The lease would not show that, since it is renewed over another connection.
        """
        health = health_pb2_grpc.HealthStub(self._channel)
        missed = 0
        while missed < _MISSED_PINGS:
            await asyncio.sleep(_PING_S)
            try:
                asking = health.Check(health_pb2.HealthCheckRequest(), metadata=self._metadata)
                await rpc.call(asking, timeout_s=_PING_S)
                missed = 0
            except OarlockError as error:
                missed = missed + 1 if isinstance(error, DeadlineError) else 0
        self.lose(UnavailableError(f"{self.name} has not answered on its connection for {2 * missed * _PING_S} s."))

    def lose(self, error: OarlockError) -> None:
        """Marks the service as lost and cancels its calls, so that a late reply is never seen."""
        if not self.lost.is_set():
            self.error = error
            self.lost.set()
            for pending in self._calls:
                pending.cancel()
            if self._pinger:
                self._pinger.cancel()

    async def close(self) -> None:
        """Unloads the job from the service and disconnects. For a lost service, its next lease renewal decides."""
        try:
            with contextlib.suppress(OarlockError):
                request = UnloadRewardRequest if self.info.role == "reward" else UnloadRequest
                await self.call("Unload", request(job_id=self.job_id), _UNLOAD_S)
        finally:
            self.lose(UnavailableError(f"{self.name} has left the job."))
            await self._channel.close()
