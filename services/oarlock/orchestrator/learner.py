"""The job's learner."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from oarlock.orchestrator.ledger import Intent
from oarlock.orchestrator.remote import Remote
from oarlock_common.settings import JobSettings
from oarlock_protos.v1 import learner_pb2 as pb
from oarlock_protos.v1.common_pb2 import Job, WeightsVersion
from oarlock_protos.v1.learner_pb2_grpc import LearnerStub
from oarlock_protos.v1.orchestrator_pb2 import ServiceInfo

CHUNK_BYTES = 2 << 20


class Learner(Remote):
    def __init__(self, info: ServiceInfo, job_id: str, settings: JobSettings) -> None:
        super().__init__(info, LearnerStub, job_id)
        self._settings, self._timeouts = settings, settings.timeouts

    async def load(self, job: Job, probe_ids: list[int], checkpoint: Path | None, step: int) -> pb.LoadLearnerReply:
        request = pb.LoadLearnerRequest(
            job=job, checkpoint_dir=str(checkpoint or ""), checkpoint_step=step, probe_token_ids=probe_ids
        )
        return await self.call("Load", request, self._timeouts.load_s)

    async def step(self, intent: Intent, examples: Sequence[pb.Example]) -> pb.StepReply:
        # The maths as logged, but today's memory settings: a step that ran out of memory must be able to shrink.
        logged = JobSettings.model_validate_json(intent.settings_json)
        header = pb.StepHeader(
            job_id=self.job_id,
            step=intent.step,
            batch_hash=intent.batch_hash,
            lr=intent.lr,
            settings_json=logged.model_copy(update={"learner": self._settings.learner}).model_dump_json(),
            example_count=len(examples),
        )
        return await self.call("Step", step_chunks(header, examples), self._timeouts.step_s)

    async def evaluate(self, step: int, examples: Sequence[pb.Example]) -> Sequence[pb.GroupLoss]:
        header = pb.StepHeader(job_id=self.job_id, step=step, example_count=len(examples))
        return (await self.call("Evaluate", step_chunks(header, examples), self._timeouts.step_s)).groups

    async def publish(self, version: WeightsVersion, endpoint: str, transfer_id: str) -> pb.PublishReply:
        request = pb.PublishRequest(job_id=self.job_id, version=version, endpoint=endpoint, transfer_id=transfer_id)
        return await self.call("Publish", request, self._timeouts.push_s)

    async def save(self, step: int, folder: Path) -> None:
        await self.call("Save", self._write_request(step, folder), self._timeouts.save_s)

    async def export(self, step: int, folder: Path) -> None:
        await self.call("Export", self._write_request(step, folder), self._timeouts.save_s)

    def _write_request(self, step: int, folder: Path) -> pb.WriteRequest:
        return pb.WriteRequest(job_id=self.job_id, step=step, folder=str(folder))


def step_chunks(header: pb.StepHeader, examples: Sequence[pb.Example]) -> Iterator[pb.StepChunk]:
    chunk, size = pb.StepChunk(header=header), 0
    for example in examples:
        if size > CHUNK_BYTES:
            yield chunk
            chunk, size = pb.StepChunk(), 0
        chunk.examples.append(example)
        size += example.ByteSize()
    yield chunk
