"""One rank's process. The engine works on a thread of its own, so weights can be sent while it trains."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from oarlock_common import rpc
from oarlock_common.engine_process import engine_class, serve_parent
from oarlock_common.errors import SupersededError
from oarlock_common.service import run_process
from oarlock_common.settings import JobSettings
from oarlock_common.weights import content_hash
from oarlock_learner.engine import Engine
from oarlock_learner.sender import HostTensor, send
from oarlock_protos.v1 import learner_pb2 as pb
from oarlock_protos.v1.common_pb2 import WeightsManifest, WeightsVersion
from oarlock_protos.v1.learner_pb2_grpc import LearnerServicer

T = TypeVar("T")


class Rank(LearnerServicer):
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._snapshot: tuple[WeightsVersion | None, list[HostTensor]] = (None, [])

    async def _on_engine_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    @rpc.handler
    async def Load(self, request: pb.LoadLearnerRequest) -> pb.LoadLearnerReply:
        settings = JobSettings.model_validate_json(request.job.settings_json)
        self._probe_ids = list(request.probe_token_ids)
        engine = engine_class("OARLOCK_LEARNER_ENGINE", "oarlock_learner.deepspeed_engine:DeepSpeedEngine")
        self._engine: Engine = await self._on_engine_thread(engine, settings, request.job.model_dir, self._probe_ids)
        if request.checkpoint_dir:
            await self._on_engine_thread(self._engine.restore, Path(request.checkpoint_dir))
        weights = await self._on_engine_thread(self._take_snapshot, request.checkpoint_step)
        return pb.LoadLearnerReply(description=self._engine.description, weights=weights)

    @rpc.handler
    async def Step(self, stream: AsyncIterator[pb.StepChunk]) -> pb.StepReply:
        chunks = [chunk async for chunk in stream]
        header, examples = chunks[0].header, [example for chunk in chunks for example in chunk.examples]
        settings = JobSettings.model_validate_json(header.settings_json)
        metrics = await self._on_engine_thread(self._engine.train, header.step, header.lr, settings, examples)
        return pb.StepReply(metrics=metrics, weights=await self._on_engine_thread(self._take_snapshot, header.step))

    def _take_snapshot(self, step: int) -> WeightsManifest:
        self._snapshot = (None, [])  # Frees the last one first. A transfer under way keeps its own hold on it.
        tensors = self._engine.snapshot()
        specs = [tensor.spec for tensor in tensors]
        version = WeightsVersion(step=step, hash=content_hash(specs, (tensor.data for tensor in tensors)))
        self._snapshot = (version, tensors)
        logprobs = self._engine.logprobs(self._probe_ids)
        return WeightsManifest(version=version, tensors=specs, probe_token_ids=self._probe_ids, probe_logprobs=logprobs)

    @rpc.handler
    async def Publish(self, request: pb.PublishRequest) -> pb.PublishReply:
        version, tensors = self._snapshot
        if version != request.version:
            raise SupersededError(f"The weights of step {request.version.step} are no longer held.")
        return pb.PublishReply(sent_bytes=await send(tensors, request.endpoint, request.transfer_id))

    @rpc.handler
    async def Save(self, request: pb.WriteRequest) -> pb.WriteReply:
        await self._on_engine_thread(self._engine.save, Path(request.folder))
        return pb.WriteReply()

    @rpc.handler
    async def Export(self, request: pb.WriteRequest) -> pb.WriteReply:
        await self._on_engine_thread(self._engine.export, Path(request.folder), self._snapshot[1])
        return pb.WriteReply()


if __name__ == "__main__":
    run_process(lambda: serve_parent("Learner", Rank()))
