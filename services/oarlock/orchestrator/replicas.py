"""The job's rollout replicas: each is kept on the newest weights, and work goes to the least loaded."""

import asyncio
import logging
import math
import time
import uuid
from collections import deque
from collections.abc import Sequence
from typing import NoReturn

from oarlock.orchestrator.defaults import share_an_accelerator
from oarlock.orchestrator.learner import Learner
from oarlock.orchestrator.metrics import JobMetrics
from oarlock.orchestrator.remote import Remote
from oarlock_common.errors import InputError, OarlockError, RefusedError, SupersededError
from oarlock_common.settings import TimeoutSettings
from oarlock_common.tasks import all_of
from oarlock_protos.v1 import rollout_pb2 as pb
from oarlock_protos.v1.common_pb2 import Job, WeightsManifest
from oarlock_protos.v1.orchestrator_pb2 import ServiceInfo
from oarlock_protos.v1.rollout_pb2_grpc import RolloutStub

log = logging.getLogger(__name__)

PUSH_ATTEMPTS = 3


class Replica(Remote):
    def __init__(self, info: ServiceInfo, job_id: str) -> None:
        super().__init__(info, RolloutStub, job_id)
        self.endpoint = ""
        self.version = -1  # Of its verified weights; -1 while it has none.
        self.in_flight = 0
        self.newer_weights = asyncio.Event()


class ReplicaPool:
    def __init__(
        self, services: Sequence[ServiceInfo], learner: Learner, timeouts: TimeoutSettings, metrics: JobMetrics
    ) -> None:
        self.replicas = [Replica(info, learner.job_id) for info in services]
        self._working = list(self.replicas)
        self._learner, self._timeouts, self._metrics = learner, timeouts, metrics
        self._latest = self._base = WeightsManifest()
        self._one_by_one = share_an_accelerator(services)
        # The oldest version that each waiting request accepts, and where it is told its replica.
        self._queue: deque[tuple[int, asyncio.Future[Replica]]] = deque()
        self._all_failed: asyncio.Future[OarlockError] = asyncio.get_running_loop().create_future()
        metrics.queue_depth.set_function(lambda: len(self._queue) + sum(r.in_flight for r in self._working))
        metrics.replicas.set_function(lambda: len(self._working))

    async def load(self, job: Job) -> None:
        async def load_one(replica: Replica) -> None:
            reply = await replica.call("Load", pb.LoadRolloutRequest(job=job), self._timeouts.load_s)
            replica.endpoint = reply.weights_endpoint
            log.info("%s: %s", replica.name, reply.description)

        if self._one_by_one:
            for replica in self.replicas:
                await load_one(replica)
        else:
            await all_of(map(load_one, self.replicas))

    def publish(self, weights: WeightsManifest, base: WeightsManifest) -> None:
        """Returns at once. `keep_current` does the pushing."""
        self._latest, self._base = weights, base
        for replica in self._working:
            replica.newer_weights.set()

    async def keep_current(self) -> NoReturn:
        """Runs for the whole job, and raises when no replica is left."""
        async with asyncio.TaskGroup() as group:
            followers = [group.create_task(self._follow(replica)) for replica in self.replicas]
            error = await self._all_failed
            for follower in followers:
                follower.cancel()
        raise error

    async def _follow(self, replica: Replica) -> None:
        """Always takes the newest version, so a slow replica skips some and delays no other."""
        failures = 0
        while await replica.newer_weights.wait() and replica in self._working:
            replica.newer_weights.clear()
            weights, started = self._latest, time.monotonic()
            try:
                sent_bytes = 0
                if weights.base_hash and replica.version < 0:
                    sent_bytes += await self._push(replica, self._base)
                sent_bytes += await self._push(replica, weights)
            except SupersededError:
                continue  # The step that replaced them is about to be published.
            except OarlockError as error:
                failures, replica.version = failures + 1, -1
                if failures == PUSH_ATTEMPTS:
                    self._drop(replica, error)
                replica.newer_weights.set()
                continue
            failures, replica.version = 0, weights.version.step
            self._metrics.record_push(sent_bytes, time.monotonic() - started)
            self._dispatch()

    async def _push(self, replica: Replica, weights: WeightsManifest) -> int:
        request = pb.ReceiveWeightsRequest(job_id=replica.job_id, weights=weights, transfer_id=uuid.uuid4().hex)
        sending = self._learner.publish(weights.version, replica.endpoint, request.transfer_id)
        sent, _ = await all_of([sending, replica.call("ReceiveWeights", request, self._timeouts.push_s)])
        return sent.sent_bytes

    async def generate(self, request: pb.GenerateRequest) -> tuple[str, Sequence[pb.Completion]]:
        """A group, and the name of the replica that sampled it. If a replica fails, another takes its work."""
        while True:
            replica = await self._acquire(request.min_version)
            try:
                reply = await replica.call("Generate", request, self._timeouts.generate_s)
                return replica.name, reply.completions
            except InputError:
                raise
            except RefusedError:
                # It lost its weights in a push that is being tried again, or its job.
                replica.version = -1
                replica.newer_weights.set()
            except OarlockError as error:
                self._drop(replica, error)
            finally:
                self._release(replica)

    async def _acquire(self, min_version: int) -> Replica:
        turn: asyncio.Future[Replica] = asyncio.get_running_loop().create_future()
        self._queue.append((min_version, turn))
        self._dispatch()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._release(turn.result())
            raise

    def _release(self, replica: Replica) -> None:
        replica.in_flight -= 1
        self._dispatch()

    def _dispatch(self) -> None:
        """No replica gets more than an even share, or the first to finish loading would take the whole step."""
        while self._queue and self._working:
            min_version, turn = self._queue[0]
            if not turn.cancelled():
                share = math.ceil((len(self._queue) + sum(r.in_flight for r in self._working)) / len(self._working))
                able = [r for r in self._working if r.version >= min_version and r.in_flight < share]
                if not able:
                    return
                replica = min(able, key=lambda r: r.in_flight)
                replica.in_flight += 1
                turn.set_result(replica)
            self._queue.popleft()

    def _drop(self, replica: Replica, error: OarlockError) -> None:
        if replica not in self._working:
            return
        self._working.remove(replica)
        if self._working:
            log.warning("%s gets no more work; %d replica(s) remain. %s", replica.name, len(self._working), error)
            self._dispatch()
        else:
            self._all_failed.set_result(OarlockError(f"No rollout replica is left. {error}"))
