"""The job's client for its learner, which follows the job from one learner service to the next."""

import asyncio
import contextlib
import re
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.orchestrator.workers.pool import none_came
from oarlock.orchestrator.workers.registry import TICK_S, Registry
from oarlock.orchestrator.workers.remote import Remote
from oarlock.state.batch_log import Sample
from oarlock.state.ledger import Intent
from oarlock_common.config.run_settings import TimeoutSettings
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import DamagedError, InputError, OarlockError, SupersededError, UnavailableError
from oarlock_common.fault_points import fault_point
from oarlock_common.files import move_into_place, remove, writing
from oarlock_common.formats.packed_tokens import CHUNK_BYTES, packed_chunks
from oarlock_protos.v1 import learner_pb2 as pb
from oarlock_protos.v1.common_pb2 import Job, NcclGroup, WeightsVersion


@dataclass
class LearnerFailure(Exception):
    """A learner failure that a retry may get past, on this service or on another."""

    cause: OarlockError
    task: str = ""  # What it was doing. Empty if it was idle.
    step: int = 0  # The step that it was training.
    lengths: Sequence[int] = ()  # Of the sequences that it was given.
    micro_batch_tokens: int = 0


class Learner:
    def __init__(self, registry: Registry, job_id: str, settings: JobSettings) -> None:
        self._registry = registry
        self.job_id = job_id
        self.settings = settings
        self.remote: Remote | None = None
        self.step_reached: int | None = None  # None until it has loaded.
        self.step_began: float | None = None  # When a step was first sent, until it is answered.
        self.micro_batch_tokens = settings.learner.micro_batch_tokens
        self.savings: dict[str, Any] = {}  # Memory settings that replace the job's, by dotted name.
        self.replays_as_logged = True
        self._reads_packed_tokens = False
        self.keepers: set[Remote] = set()  # The replicas that keep a copy of the weights, and so can take patches.
        # The colocation lock: entered for work on the learner's devices, which replicas may have to vacate first.
        self.device_lock: Callable[[], contextlib.AbstractAsyncContextManager[None]] = contextlib.nullcontext
        self._engine = asyncio.Lock()  # Keeps NCCL weight syncs and the ranks' work apart, in order of asking.

    @property
    def _timeouts(self) -> TimeoutSettings:
        return self.settings.timeouts

    @contextlib.asynccontextmanager
    async def _busy(self) -> AsyncIterator[None]:
        await asyncio.sleep(0)  # So that the syncs of weights that were just published ask first.
        async with self._engine, self.device_lock():
            yield

    @contextlib.asynccontextmanager
    async def between_steps(self, version: WeightsVersion) -> AsyncIterator[None]:
        """Waits until the ranks are idle, and keeps them so. Raises if they have by then moved on from `version`."""
        async with self._engine:
            if self.step_began is not None or self.step_reached != version.step:
                raise LearnerFailure(SupersededError(f"The weights of step {version.step} are no longer held."))
            yield

    async def acquire(self) -> Remote:
        registry = self._registry
        registry.weights["learner"][self.job_id] = 1
        deadline = registry.clock() + self._timeouts.register_s
        while not (remote := self.remote or registry.take(self.job_id, "learner", self.settings.learner.ranks)):
            if registry.clock() > deadline:
                raise none_came("learner", self.settings)
            await asyncio.sleep(TICK_S)
        self.remote = remote
        return remote

    async def release(self, failure: OarlockError | None = None) -> None:
        """Returns the learner service to the registry. After a failure it stays loaded, as its ranks may be sound."""
        remote = self.remote
        self.remote = None
        self.step_reached = None
        self.step_began = None
        if remote:
            if failure:
                remote.lose(failure)
            await self._registry.give_back(remote)

    async def close(self) -> None:
        self._registry.weights["learner"].pop(self.job_id, None)
        await self.release()

    async def _call(self, method: str, request: Any, timeout_s: float | None, task: str, *work: Any) -> Any:
        try:
            if not self.remote:
                raise UnavailableError("The job has no learner.")
            return await self.remote.call(method, request, timeout_s)
        except (InputError, DamagedError):
            raise
        except OarlockError as error:
            raise LearnerFailure(error, task, *work) from None

    async def load(
        self, job: Job, probe_ids: list[int], checkpoint: Path | None, step: int, keep: str
    ) -> pb.LoadLearnerReply:
        """Loads the model or a checkpoint on the learner. `keep` names an incarnation that need not load again."""
        request = pb.LoadLearnerRequest(
            job=job,
            checkpoint_dir=str(checkpoint or ""),
            checkpoint_step=step,
            probe_token_ids=probe_ids,
            incarnation=uuid.uuid4().hex[:12],
            keep_incarnation=keep,
        )
        if self.savings:
            request.job.settings_json = self.settings.with_values(self.savings).model_dump_json()
        remote = await self.acquire()
        async with self.device_lock(), self._registry.load_lock(remote):
            reply = await self._call("Load", request, self._timeouts.load_s, "loading")
        self.step_reached = reply.weights.version.step
        self.incarnation = reply.incarnation
        self._reads_packed_tokens = reply.reads_packed_tokens
        return reply

    async def step(self, intent: Intent, samples: deque[Sample]) -> pb.StepReply:
        """Trains on `samples`. Each is taken from the queue as it is sent, so that its memory is freed."""
        # The math as logged, but today's memory settings: a step that ran out of memory must be able to shrink.
        logged = JobSettings.model_validate_json(intent.settings_json)
        memory = self.settings.learner
        as_logged = self.replays_as_logged and logged.learner == memory
        tokens = (as_logged and intent.result.micro_batch_tokens) or self.micro_batch_tokens
        settings = logged.model_copy(update={"learner": memory}).replace("learner", micro_batch_tokens=tokens)
        settings = settings.replace("kl", coef=intent.batch_metrics.get("kl_coef", logged.kl.coef))
        header = pb.StepHeader(
            job_id=self.job_id,
            step=intent.step,
            batch_hash=intent.batch_hash,
            lr=intent.lr,
            settings_json=settings.with_values(self.savings).model_dump_json(),
            example_count=len(samples),
            skip_updates=intent.result.skip_updates,
            wants_patches=bool(self.keepers),
        )
        work = (f"step {intent.step}", intent.step, _lengths(samples), tokens)
        taken = (samples.popleft() for _ in range(len(samples)))
        if self._reads_packed_tokens:
            chunks = packed_chunks(header, taken)
        else:
            chunks = step_chunks(header, map(Sample.example, taken))
        async with self._busy():
            if self.step_began is None:
                self.step_began = time.monotonic()
            reply = await self._call("Step", chunks, self._timeouts.step_s, *work)
            self.step_reached = intent.step
            self.step_began = None
        return reply

    async def evaluate(self, step: int, examples: Sequence[pb.Example]) -> Sequence[pb.GroupLoss]:
        memory = {**self.savings, "learner.micro_batch_tokens": self.micro_batch_tokens}
        settings = self.settings.with_values(memory).model_dump_json()
        header = pb.StepHeader(job_id=self.job_id, step=step, settings_json=settings, example_count=len(examples))
        work = (f"the evaluation of step {step}", 0, _lengths(examples), self.micro_batch_tokens)
        return (await self._call("Evaluate", step_chunks(header, examples), self._timeouts.step_s, *work)).groups

    async def publish(self, version: WeightsVersion, **destination: Any) -> pb.PublishReply:
        request = pb.PublishRequest(job_id=self.job_id, version=version, **destination)
        return await self._call("Publish", request, self._timeouts.push_s, "a weight sync")

    async def open_nccl(self, replica: str) -> NcclGroup:
        return await self._call("OpenNccl", NcclGroup(replica=replica), self._timeouts.push_s, "a weight sync")

    async def save(self, step: int, folder: Path) -> None:
        async with self._busy():
            await self._write("Save", step, folder)

    async def export(self, step: int, folder: Path) -> None:
        async with self._busy():
            await self._write("Export", step, folder)

    async def _write(self, method: str, step: int, folder: Path) -> None:
        """Has the learner write a checkpoint or an export, then renames it to `folder`.

        The learner writes under its incarnation's name, so that one that has been replaced can overwrite nothing.
        """
        own = folder.with_name(f".{folder.name}.{self.incarnation}")
        request = pb.WriteRequest(job_id=self.job_id, step=step, folder=str(own))
        await self._call(method, request, self._timeouts.save_s, f"writing {folder}")
        with writing(folder):
            move_into_place(own, folder)
        fault_point("renamed", name=folder.name)
        for leftover in folder.parent.glob(".*"):
            if re.fullmatch(rf"\.\.?{re.escape(folder.name)}\.[0-9a-f]{{12}}(\.partial)?", leftover.name):
                await asyncio.to_thread(remove_leftover, leftover)


def remove_leftover(path: Path) -> None:
    with contextlib.suppress(OSError):  # A learner that has been replaced may still be writing it.
        remove(path)


def _lengths(sequences: Iterable[Sample | pb.Example]) -> list[int]:
    return [len(each.prompt_ids) + len(each.completion_ids) for each in sequences]


def step_chunks(header: pb.StepHeader, examples: Iterable[pb.Example]) -> Iterator[pb.StepChunk]:
    chunk = pb.StepChunk(header=header)
    size = 0
    for example in examples:
        if size > CHUNK_BYTES:
            yield chunk
            chunk = pb.StepChunk()
            size = 0
        chunk.examples.append(example)
        size += example.ByteSize()
    yield chunk
