"""The process of one learner rank. The engine has a separate thread, so calls and weight sync go on while it trains."""

import asyncio
import contextlib
import functools
import os
import re
import sys
import traceback
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import OutOfMemoryError, SupersededError, describe
from oarlock_common.fault_points import fault_point
from oarlock_common.serving import rpc
from oarlock_common.serving.engine_process import engine_class, serve_parent
from oarlock_common.serving.service import run_process
from oarlock_common.weight_sync import weights
from oarlock_learner import progress
from oarlock_learner.engines.interface import Engine
from oarlock_learner.service.probe import probe_ids_at
from oarlock_learner.weight_sync.sender import Patches, send
from oarlock_learner.weight_sync.snapshots import Snapshot, Snapshots
from oarlock_protos.v1 import learner_pb2 as pb
from oarlock_protos.v1.common_pb2 import WeightsManifest, WeightsVersion
from oarlock_protos.v1.learner_pb2_grpc import LearnerServicer

T = TypeVar("T")

# A weight transfer holds its snapshot in host memory. Beyond this many versions, the oldest transfers are canceled.
MAX_VERSIONS_IN_TRANSFER = 3


class Rank(LearnerServicer):
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._id = uuid.uuid4().hex
        self._gauge = self._thread.submit(progress.ThreadGauge, os.environ.get("DS_ACCELERATOR") == "cpu").result()
        self._snapshots = Snapshots()
        self._current: Snapshot | None = None
        self._base: Snapshot | None = None
        self._transfers: dict[asyncio.Timeout, int] = {}  # The step whose weights each transfer sends.

    async def _on_engine_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            result = await asyncio.wrap_future(self._thread.submit(function, *arguments))
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error), re.IGNORECASE):
                raise OutOfMemoryError(describe(error)) from None
            raise
        progress.advance()
        return result

    @rpc.handler
    async def Progress(self, request: pb.ProgressRequest) -> pb.ProgressReply:
        if request.log_stacks:
            # In one write, since all the ranks dump into one log at once.
            stacks = "\n".join("".join(traceback.format_stack(frame)) for frame in sys._current_frames().values())
            sys.stderr.write(f"Rank {os.environ['RANK']} has made no progress. Its threads:\n{stacks}")
            sys.stderr.flush()
        return pb.ProgressReply(done={self._id: progress.pieces_done()}, busy=self._gauge.is_busy())

    @rpc.handler
    async def Load(self, request: pb.LoadLearnerRequest) -> pb.LoadLearnerReply:
        self._request = request
        self._settings = JobSettings.model_validate_json(request.job.settings_json)
        return await self._on_engine_thread(self._load)

    def _load(self) -> pb.LoadLearnerReply:
        request = self._request
        if request.companion:
            engine = engine_class(
                "OARLOCK_COMPANION_ENGINE", "oarlock_learner.engines.auxiliary_engine:AuxiliaryEngine"
            )
            engine = functools.partial(engine, name=request.companion)
        else:
            engine = engine_class("OARLOCK_LEARNER_ENGINE", "oarlock_learner.engines.deepspeed_engine:DeepSpeedEngine")
        self._has_replicas = self._settings.traits.needs_replicas and not request.companion
        self._engine: Engine = engine(self._settings, request.job.model_dir, list(request.probe_token_ids))
        if request.checkpoint_dir:
            self._engine.restore(Path(request.checkpoint_dir))
        if self._has_replicas and (base := self._engine.quantised_base()):
            self._base = self._snapshots.take(0, base)
        return pb.LoadLearnerReply(
            description=self._engine.description,
            weights=self._version(request.checkpoint_step),
            base=self._base.manifest if self._base else None,
        )

    @rpc.handler
    async def Step(self, stream: AsyncIterator[pb.StepChunk]) -> pb.StepReply:
        header, examples = await _receive(stream)
        settings = JobSettings.model_validate_json(header.settings_json)
        metrics = await self._on_engine_thread(
            self._engine.train, header.step, header.lr, settings, examples, header.skip_updates
        )
        weights = await self._on_engine_thread(self._version, header.step)
        if numerics := getattr(self._engine, "numerics", ""):
            layouts = (self._settings.learner, settings.learner, settings.reference, settings.critic)
            numerics = xxhash.xxh3_64_hexdigest(
                repr([numerics, *(each.model_dump_json() for each in layouts)]).encode()
            )
        return pb.StepReply(metrics=metrics, weights=weights, numerics=numerics)

    @rpc.handler
    async def Evaluate(self, stream: AsyncIterator[pb.StepChunk]) -> pb.EvaluateReply:
        header, examples = await _receive(stream)
        settings = JobSettings.model_validate_json(header.settings_json) if header.settings_json else None
        return pb.EvaluateReply(groups=await self._on_engine_thread(self._engine.evaluate, examples, settings))

    @rpc.handler
    async def Annotate(self, stream: AsyncIterator[pb.StepChunk]) -> pb.AnnotateReply:
        header, examples = await _receive(stream)
        settings = JobSettings.model_validate_json(header.settings_json) if header.settings_json else self._settings
        return pb.AnnotateReply(annotations=await self._on_engine_thread(self._engine.annotate, examples, settings))

    def _version(self, step: int) -> WeightsManifest:
        """Returns the manifest of the weights after `step`, taking a snapshot if the job has rollout replicas."""
        if not self._has_replicas:
            return WeightsManifest(version=WeightsVersion(step=step))
        last = self._release_snapshot()
        current = self._snapshots.take(step, self._engine.snapshot())
        if last:
            current.patches[last.manifest.version.hash] = Patches(last.tensors, current.tensors)
        manifest = current.manifest
        probe_ids = probe_ids_at(step, self._request.probe_token_ids, self._settings)
        manifest.probe_token_ids.extend(probe_ids)
        manifest.probe_logprobs.extend(self._engine.logprobs(probe_ids))
        manifest.adapter_config_json = self._engine.adapter_config_json
        manifest.base_hash = self._base.manifest.version.hash if self._base else ""
        self._current = current
        return manifest

    def _release_snapshot(self) -> Snapshot | None:
        """Releases the current snapshot, and returns it if replicas may want patches against it.

        A transfer in progress keeps a separate reference to it.
        """
        last = self._current
        self._current = None
        if not (last and last.was_sent and weights.suits_patches(last.manifest)):
            return None
        last.patches.clear()  # Unused patches would keep the previous version in memory.
        return last

    @rpc.handler
    async def Publish(self, request: pb.PublishRequest) -> pb.PublishReply:
        for held in (self._current, self._base):
            if held and held.manifest.version == request.version:
                with contextlib.suppress(TimeoutError):
                    return pb.PublishReply(sent_bytes=await self._transfer(held, request))
                break
        raise SupersededError(f"The weights of step {request.version.step} are no longer held.")

    async def _transfer(self, held: Snapshot, request: pb.PublishRequest) -> int:
        if request.HasField("nccl"):
            await self._on_engine_thread(self._engine.broadcast, held.tensors, request.nccl)
            return weights.size_of(held.manifest)
        async with asyncio.timeout(None) as ours:
            if held is not self._base:
                self._transfers[ours] = request.version.step
            newest = sorted(set(self._transfers.values()))[-MAX_VERSIONS_IN_TRANSFER:]
            for transfer, step in self._transfers.items():
                if step not in newest and not transfer.expired():
                    transfer.reschedule(0)
            held.was_sent, changes = True, held.patches.get(request.kept_hash)
            stall_s = 2 * self._settings.timeouts.stall_s  # The replica times out first, so a stall is blamed on it.
            try:
                return await send(held.tensors, request.endpoint, request.transfer_id, stall_s, changes)
            finally:
                self._transfers.pop(ours, None)

    @rpc.handler
    async def Save(self, request: pb.WriteRequest) -> pb.WriteReply:
        await self._on_engine_thread(lambda: fault_point("saving", rank=int(os.environ["RANK"])))
        await self._on_engine_thread(self._engine.save, Path(request.folder))
        if self._current:
            return pb.WriteReply(weights_hash=self._current.manifest.version.hash)
        return pb.WriteReply(weights_hash=await self._on_engine_thread(self._engine.weights_hash))

    @rpc.handler
    async def Export(self, request: pb.WriteRequest) -> pb.WriteReply:
        await self._on_engine_thread(self._engine.export, Path(request.folder), self._request.job.stop_token_ids)
        return pb.WriteReply()


async def _receive(stream: AsyncIterator[pb.StepChunk]) -> tuple[pb.StepHeader, list[pb.Example]]:
    chunks = [chunk async for chunk in stream]
    return chunks[0].header, [example for chunk in chunks for example in chunk.examples]


if __name__ == "__main__":
    run_process(lambda: serve_parent("Learner", Rank(), outlasts_warnings=True))
