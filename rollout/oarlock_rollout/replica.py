"""The engine's process. It generates only with whole weights that have been checked against the learner."""

import asyncio
import functools
import os
import statistics
import time
from collections.abc import Awaitable, Callable

from oarlock_common import rpc
from oarlock_common.engine_process import engine_class, serve_parent
from oarlock_common.errors import DeadlineError, InputError, OarlockError, RefusedError
from oarlock_common.service import run_process
from oarlock_common.settings import JobSettings
from oarlock_common.tasks import to_the_end
from oarlock_protos.v1 import rollout_pb2 as pb
from oarlock_protos.v1.common_pb2 import WeightsManifest, WeightsVersion
from oarlock_protos.v1.rollout_pb2_grpc import RolloutServicer
from oarlock_rollout.answer import Answer
from oarlock_rollout.engine import Engine
from oarlock_rollout.receiver import WeightReceiver, in_learners_memory

_TICK_S = 1.0


class Replica(RolloutServicer):
    def __init__(self) -> None:
        self._version: WeightsVersion | None = None
        self._base_hash = ""  # Of the last whole weights loaded. Empty while they are the model folder's.
        self._receiving = asyncio.Lock()
        # Held while weights change. A request passes through it on its way in, so it waits for the change.
        self._gate = asyncio.Lock()
        self._sampling: set[asyncio.Task[None]] = set()
        self._silent_s = self._checked = 0.0
        self._asleep = False

    @rpc.handler
    async def Load(self, request: pb.LoadRolloutRequest) -> pb.LoadRolloutReply:
        settings = JobSettings.model_validate_json(request.job.settings_json)
        exact = settings.learner.dtype == settings.rollout.dtype == "fp32"
        self._tolerance = settings.rollout.probe_tolerance or (0.002 if exact else 0.25)
        # Rounding in bf16 differs from model to model. The first probe measures it, and sets a closer limit.
        self._calibrating = not (exact or settings.rollout.probe_tolerance)
        engine = engine_class("OARLOCK_ROLLOUT_ENGINE", "oarlock_rollout.vllm_engine:VllmEngine")
        self._engine: Engine = engine(settings, request.job.model_dir)
        self._stall_s = settings.timeouts.stall_s
        self._receiver = WeightReceiver(os.environ["OARLOCK_WEIGHTS_HOST"], self._stall_s)
        return pb.LoadRolloutReply(description=self._engine.description, weights_endpoint=self._receiver.endpoint)

    @rpc.handler
    async def Generate(self, request: pb.GenerateRequest) -> pb.GenerateReply:
        if not request.prompt_ids or not request.seeds or request.max_new_tokens < 1:
            raise InputError("Generate needs a prompt, at least one seed and a positive max_new_tokens.")
        answers = [Answer(seed, self._note_progress) for seed in request.seeds]
        while unfinished := [answer for answer in answers if not answer.finished]:
            await self._sample_until_weights_change(request, unfinished)
        weights = sorted({version for answer in answers for version in answer.sampled_by})
        return pb.GenerateReply(
            completions=[answer.completion for answer in answers],
            weights=[WeightsVersion(step=step, hash=digest) for step, digest in weights],
        )

    async def _sample_until_weights_change(self, request: pb.GenerateRequest, answers: list[Answer]) -> None:
        """An engine's request never spans two versions, so there is no doubt about any token's."""
        async with self._gate:
            if self._version is None or self._version.step < request.min_version:
                raise RefusedError(f"It has no verified weights of step {request.min_version} or later.")
            await self._set_asleep(False)
            for answer in answers:
                answer.version = self._version
            task = asyncio.create_task(self._engine.generate(request, answers))
            self._sampling.add(task)
            task.add_done_callback(self._sampling.discard)
        try:
            while not (await asyncio.wait([task], timeout=_TICK_S))[0]:
                self._check_progress()
        finally:
            task.cancel()
        if not task.cancelled():
            task.result()

    def _note_progress(self) -> None:
        self._silent_s = 0.0

    def _check_progress(self) -> None:
        """Time is counted in ticks, so that a pause of the whole machine is not taken for the engine's."""
        now = time.monotonic()
        self._silent_s, self._checked = self._silent_s + min(now - self._checked, _TICK_S), now
        if self._silent_s > self._stall_s:
            raise DeadlineError(f"The engine has made no token for {self._stall_s:g} s (timeouts.stall_s).")

    @rpc.handler
    async def ReceiveWeights(self, request: pb.ReceiveWeightsRequest) -> pb.ReceiveWeightsReply:
        manifest, receiver = request.weights, self._receiver
        if request.HasField("nccl"):
            receive = functools.partial(self._engine.receive_weights, request.nccl, manifest.tensors)
            return pb.ReceiveWeightsReply(probe_gap=await to_the_end(self._change_weights(receive, manifest)))
        source = (
            in_learners_memory(manifest)
            if request.from_shared_memory
            else receiver.staged(request.transfer_id, manifest)
        )
        # Generation goes on with the old weights until the new are staged and their hash is right.
        async with self._receiving, source as path:
            if path is None:
                return pb.ReceiveWeightsReply(out_of_reach=True)
            gap = await to_the_end(self._change_weights(lambda: self._load(path, manifest), manifest))
            return pb.ReceiveWeightsReply(probe_gap=gap, kept_hash=receiver.kept_hash)

    async def _change_weights(self, load: Callable[[], Awaitable[None]], manifest: WeightsManifest) -> float:
        """Returns the gap from the learner on the probe text."""
        async with self._gate:
            self._version = None
            await self._interrupt()
            await self._set_asleep(False)
            await load()
            if not manifest.probe_token_ids:  # A quantised base, which is checked with the adapter that follows it.
                return 0
            gap = await self._probe(manifest)
            self._version = manifest.version
            self._note_progress()
        return gap

    @rpc.handler
    async def Sleep(self, request: pb.SleepRequest) -> pb.SleepReply:
        async with self._gate:
            await self._interrupt()
            await self._set_asleep(True)
        return pb.SleepReply()

    async def _set_asleep(self, asleep: bool) -> None:
        async def change() -> None:
            await (self._engine.sleep() if asleep else self._engine.wake())
            self._asleep = asleep

        if asleep != self._asleep:
            await to_the_end(change())

    async def _interrupt(self) -> None:
        for task in self._sampling:
            task.cancel()
        await asyncio.gather(*self._sampling, return_exceptions=True)

    async def _load(self, path: str, manifest: WeightsManifest) -> None:
        if not manifest.adapter_config_json:
            self._base_hash = "partly loaded"
            await self._engine.load_weights(path, manifest.tensors)
            self._base_hash = manifest.version.hash
        elif manifest.base_hash == self._base_hash:
            await self._engine.load_adapter(path, manifest.tensors, manifest.adapter_config_json)
        else:
            raise RefusedError("The adapter belongs on other weights than this replica holds.")

    async def _probe(self, manifest: WeightsManifest) -> float:
        ours = await self._engine.logprobs(manifest.probe_token_ids)
        gap = statistics.fmean(abs(a - b) for a, b in zip(ours, manifest.probe_logprobs, strict=True))
        if not gap <= self._tolerance:  # Written so that NaN fails.
            raise OarlockError(
                f"With the weights of step {manifest.version.step} it disagrees with the learner: log-probabilities "
                f"on the probe text differ by {gap:.3g} on average, and rollout.probe_tolerance is {self._tolerance:g}."
            )
        if self._calibrating:
            self._tolerance, self._calibrating = max(0.08, 3 * gap), False
        return gap


if __name__ == "__main__":
    run_process(lambda: serve_parent("Rollout", Replica()))
