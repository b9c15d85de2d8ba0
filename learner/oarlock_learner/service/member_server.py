"""The gRPC service of a multi-node learner's other nodes, or of an auxiliary model. The first node calls it."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import RefusedError
from oarlock_common.process import devices
from oarlock_common.serving import rpc
from oarlock_common.serving.service import ServiceOptions
from oarlock_common.serving.worker import WorkerService
from oarlock_learner import progress
from oarlock_learner.service.checkpoint_shares import hash_here
from oarlock_learner.service.rank_group import Call, RankGroup
from oarlock_learner.service.server import check_model
from oarlock_learner.service.shared_batch import SharedBatch
from oarlock_protos.v1 import learner_pb2 as pb
from oarlock_protos.v1.learner_pb2_grpc import LearnerServicer


class MemberService(WorkerService, LearnerServicer):
    name = "Learner"

    def __init__(self, options: ServiceOptions) -> None:
        super().__init__(options)
        self.info.devices.extend(devices.detect())
        self.info.leader = options.leader
        self._rank_group: RankGroup | None = None

    def _claim(self) -> int:
        """Refuses a call that is meant for an earlier process.

        Only the first node checks terms and claims, so this service keeps working through an orchestrator restart.
        """
        if rpc.caller.get().get("oarlock-instance") != self.info.instance:
            raise RefusedError("The call is for an earlier process.")
        return 0

    @rpc.handler
    async def Load(self, request: pb.LoadLearnerRequest) -> pb.LoadLearnerReply:
        return await self.load(request.job.id, lambda: self._start(request), lambda: None)

    async def _start(self, request: pb.LoadLearnerRequest) -> pb.LoadLearnerReply:
        self._stall_s = JobSettings.model_validate_json(request.job.settings_json).timeouts.stall_s
        self._rank_group = RankGroup()
        await asyncio.to_thread(check_model, request.job)
        return await self._rank_group.load(request, request.place, self.info.devices[0].kind, self.options.host)

    @rpc.handler
    async def Step(self, stream: AsyncIterator[pb.StepChunk]) -> pb.StepReply:
        batch = await SharedBatch.receive(stream)
        reply = await self._relay(lambda stub: stub.Step(iter(batch.chunks)))
        self.info.version = str(reply.weights.version.step)
        return reply

    @rpc.handler
    async def Evaluate(self, stream: AsyncIterator[pb.StepChunk]) -> pb.EvaluateReply:
        batch = await SharedBatch.receive(stream)
        return await self._relay(lambda stub: stub.Evaluate(iter(batch.chunks)))

    @rpc.handler
    async def Annotate(self, stream: AsyncIterator[pb.StepChunk]) -> pb.AnnotateReply:
        batch = await SharedBatch.receive(stream)
        return await self._relay(lambda stub: stub.Annotate(iter(batch.chunks)))

    @rpc.handler
    async def Publish(self, request: pb.PublishRequest) -> pb.PublishReply:
        return await self._relay(lambda stub: stub.Publish(request))

    @rpc.handler
    async def Save(self, request: pb.WriteRequest) -> pb.WriteReply:
        return await self._relay(lambda stub: stub.Save(request))

    @rpc.handler
    async def Export(self, request: pb.WriteRequest) -> pb.WriteReply:
        return await self._relay(lambda stub: stub.Export(request))

    @rpc.handler
    async def Progress(self, request: pb.ProgressRequest) -> pb.ProgressReply:
        self._claim()
        if self._rank_group:
            return await self._rank_group.progress(request)
        return pb.ProgressReply(done={self.info.instance: progress.pieces_done()})  # It may be hashing a checkpoint.

    @rpc.handler
    async def HashFiles(self, request: pb.HashFilesRequest) -> pb.HashFilesReply:
        self._claim()
        return await hash_here(request)

    async def _relay(self, call: Call) -> Any:
        self.require_job(self.info.job)
        assert self._rank_group
        return await self._rank_group.all_ranks(call)

    async def watch(self) -> None:
        assert self._rank_group
        await self._rank_group.watch(self._stall_s)

    async def release(self) -> None:
        rank_group = self._rank_group
        self._rank_group = None
        if rank_group:
            await rank_group.stop()
