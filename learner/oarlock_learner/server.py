"""The Learner contract. This light process starts the ranks, and sees that each step is taken once."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import Counter, Gauge, Histogram

from oarlock_common import devices, rpc
from oarlock_common.errors import InputError, RefusedError
from oarlock_common.files import written_aside
from oarlock_common.service import SECONDS_BUCKETS, ServiceOptions, WorkerService
from oarlock_common.settings import JobSettings
from oarlock_learner import checkpoints
from oarlock_learner.gang import Gang
from oarlock_learner.packing import trained_count
from oarlock_protos.v1 import learner_pb2 as pb
from oarlock_protos.v1.common_pb2 import WeightsVersion
from oarlock_protos.v1.learner_pb2_grpc import LearnerServicer


@dataclass(frozen=True)
class _Accepted:
    """The newest step that was accepted, running or done."""

    step: int
    batch_hash: str
    reply: asyncio.Task[pb.StepReply]


class LearnerService(WorkerService, LearnerServicer):
    name = "Learner"

    def __init__(self, options: ServiceOptions) -> None:
        super().__init__(options)
        self.info.devices.extend(devices.detect())
        self._gang: Gang | None = None
        self._accepted: _Accepted | None = None
        self._ranks_busy = asyncio.Lock()
        ours = self.metrics
        self._step = Gauge("oarlock_learner_step", "Last step applied.", registry=ours)
        self._tokens = Counter("oarlock_learner_tokens", "Answer tokens trained on.", registry=ours)
        self._samples = Counter("oarlock_learner_samples", "Samples trained on.", registry=ours)
        self._skipped = Counter("oarlock_learner_skipped_updates", "Non-finite updates skipped.", registry=ours)
        self._weight_bytes = Counter("oarlock_learner_weight_bytes", "Bytes of weights sent.", registry=ours)
        self._seconds = Histogram(
            "oarlock_learner_phase_seconds", "Time for a call.", ["phase"], buckets=SECONDS_BUCKETS, registry=ours
        )

    @rpc.handler
    async def Load(self, request: pb.LoadLearnerRequest) -> pb.LoadLearnerReply:
        settings = JobSettings.model_validate_json(request.job.settings_json)
        ranks, device = settings.learner.ranks, self.info.devices[0].kind
        if device != "cpu" and ranks > len(self.info.devices):
            raise InputError(f"learner.ranks is {ranks}, but the learner sees {len(self.info.devices)} device(s).")
        async with self.loading(request.job.id):
            self._request, self._settings = request, settings
            if request.checkpoint_dir:
                await asyncio.to_thread(checkpoints.verify, Path(request.checkpoint_dir), settings.learner)
            self._gang = Gang()
            await self._gang.start(ranks, device)
            reply = await self._gang.all_ranks(lambda stub: stub.Load(request, wait_for_ready=True))
            self._hold(reply.weights.version)
        return reply

    @rpc.handler
    async def Step(self, stream: AsyncIterator[pb.StepChunk]) -> pb.StepReply:
        header, chunks = await self._receive(stream)
        gang = self._gang_for(header.job_id)
        accepted = self._accepted
        if accepted and accepted.step == header.step:
            if accepted.batch_hash != header.batch_hash:
                raise RefusedError(f"Step {header.step} was taken with another batch; step {header.step + 1} is next.")
        elif header.step == self._version.step + 1:
            accepted = _Accepted(header.step, header.batch_hash, asyncio.create_task(self._train(gang, chunks)))
            self._accepted = accepted
        else:
            raise RefusedError(f"Step {header.step} is out of order; step {self._version.step + 1} is next.")
        # The step goes on if its caller hangs up, so that a repeat finds it.
        return await asyncio.shield(accepted.reply)

    async def _train(self, gang: Gang, chunks: list[pb.StepChunk]) -> pb.StepReply:
        async with self._ranks_busy:
            try:
                with self._seconds.labels("step").time():
                    reply = await gang.all_ranks(lambda stub: stub.Step(iter(chunks)))
            except Exception:
                if gang is self._gang:  # Part of the step may have been applied, so these weights are of no version.
                    self.info.state, self.info.version = "failed", ""
                    await self.release()
                raise
            self._hold(reply.weights.version)
        self._samples.inc(chunks[0].header.example_count)
        self._tokens.inc(sum(trained_count(example) for chunk in chunks for example in chunk.examples))
        self._skipped.inc(reply.metrics.get("skipped_updates", 0))
        return reply

    @rpc.handler
    async def Evaluate(self, stream: AsyncIterator[pb.StepChunk]) -> pb.EvaluateReply:
        header, chunks = await self._receive(stream)
        async with self._ranks_busy:
            with self._seconds.labels("evaluate").time():
                return await self._gang_at(header).all_ranks(lambda stub: stub.Evaluate(iter(chunks)))

    async def _receive(self, stream: AsyncIterator[pb.StepChunk]) -> tuple[pb.StepHeader, list[pb.StepChunk]]:
        chunks = [chunk async for chunk in stream]
        header = chunks[0].header if chunks else pb.StepHeader()
        self.require_job(header.job_id)
        _check_examples(header, chunks, self._settings.samples_answers)
        return header, chunks

    @rpc.handler
    async def Publish(self, request: pb.PublishRequest) -> pb.PublishReply:
        with self._seconds.labels("publish").time():
            reply = await self._gang_for(request.job_id).first_rank(lambda stub: stub.Publish(request))
        self._weight_bytes.inc(reply.sent_bytes)
        return reply

    @rpc.handler
    async def Save(self, request: pb.WriteRequest) -> pb.WriteReply:
        async with self._ranks_busy:
            gang = self._gang_at(request)
            with self._seconds.labels("save").time(), written_aside(Path(request.folder)) as aside:
                reply = await gang.all_ranks(lambda stub: stub.Save(pb.WriteRequest(folder=str(aside))))
                await asyncio.to_thread(checkpoints.seal, aside, request.step, reply.weights_hash, self._request)
        return reply

    @rpc.handler
    async def Export(self, request: pb.WriteRequest) -> pb.WriteReply:
        async with self._ranks_busy:
            gang = self._gang_at(request)
            with self._seconds.labels("export").time(), written_aside(Path(request.folder)) as aside:
                await gang.all_ranks(lambda stub: stub.Export(pb.WriteRequest(folder=str(aside))))
        return pb.WriteReply()

    def _hold(self, version: WeightsVersion) -> None:
        self._version = version
        self.info.version = str(version.step)
        self._step.set(version.step)

    def _gang_for(self, job_id: str) -> Gang:
        self.require_job(job_id)
        assert self._gang
        return self._gang

    def _gang_at(self, request: pb.WriteRequest | pb.StepHeader) -> Gang:
        gang = self._gang_for(request.job_id)
        if request.step != self._version.step:
            raise RefusedError(f"It holds the weights of step {self._version.step}, not {request.step}.")
        return gang

    async def release(self) -> None:
        gang, self._gang, self._accepted = self._gang, None, None
        if gang:
            await gang.stop()


def _check_examples(header: pb.StepHeader, chunks: list[pb.StepChunk], sampled: bool) -> None:
    examples = [example for chunk in chunks for example in chunk.examples]
    if len(examples) != header.example_count:
        raise InputError(f"Step {header.step} announced {header.example_count} examples and sent {len(examples)}.")
    for index, example in enumerate(examples):
        lengths = {len(example.completion_ids), len(example.trained or example.completion_ids)}
        lengths |= {len(example.sampler_logprobs), len(example.versions)} if sampled else set()
        if not example.prompt_ids or len(lengths) > 1:
            raise InputError(
                f"Example {index} of step {header.step} needs a prompt, a mask as long as its completion if it has "
                "one, and in RL a log-probability and a version for each completion token."
            )
