"""A learner whose weights are a hash chain of the batches that it has trained on."""

import asyncio
from pathlib import Path

from oarlock_common.errors import RefusedError, SupersededError
from oarlock_common.files import atomic_write, hash_file
from oarlock_common.formats import checkpoints
from oarlock_common.formats.packed_tokens import examples_in
from oarlock_common.serving import rpc
from oarlock_common.tasks import in_background
from oarlock_protos.v1 import learner_pb2 as pb
from oarlock_protos.v1.common_pb2 import WeightsManifest, WeightsVersion
from tests.simulation.worker import Worker
from tests.support.fakes import trained

START = "00" * 8
_METRICS = {"loss": 0, "updates": 1, "skipped_updates": 0, "micro_batch_tokens": 64}


def next_weights(weights, lr, examples):
    return trained(bytes.fromhex(without_rounding(weights)), lr, examples)[:8].hex()


def without_rounding(weights):
    """Where replays are not exact, a hash ends in "~" and a mark of the ranks that computed it."""
    return weights.partition("~")[0]


class Learner(Worker):
    """It keeps the contract of learner.proto. A step or a save outlasts its caller, and a repeat shares it."""

    name = "Learner"

    @rpc.handler
    async def Load(self, request):
        def kept():
            same = (request.job, request.keep_incarnation) == (self.engine.job, self.engine.loaded.incarnation)
            return self._state(self.engine) if same else None

        return await self.load(request.job.id, lambda: self._start(request), kept)

    async def _start(self, request):
        engine = await self.start_engine(request.job, loaded=request, busy=asyncio.Lock(), accepted=None, saving=None)
        weights = START
        if request.checkpoint_dir:
            checkpoints.read(Path(request.checkpoint_dir))
            weights = Path(request.checkpoint_dir, "weights").read_text()
        self._hold(engine, request.checkpoint_step, weights)
        self.note("loaded", step=request.checkpoint_step, weights=weights)
        return self._state(engine)

    def _hold(self, engine, step, weights):
        engine.previous = engine.version.hash if hasattr(engine, "version") else ""
        engine.version = self.world.shared_memory[self.process] = WeightsVersion(step=step, hash=weights)

    def _state(self, engine):
        weights = WeightsManifest(version=engine.version, probe_token_ids=[1, 2], probe_logprobs=[-1])
        weights.protocol = protocol = self.world.schedule.protocol
        weights.patched_from = getattr(engine, "previous", "")
        weights.shared.name = self.process.name
        return pb.LoadLearnerReply(
            weights=weights, incarnation=engine.loaded.incarnation, reads_packed_tokens=protocol > 0
        )

    def _in_turn(self, engine, step, work):
        async def run():
            async with engine.busy:
                if engine is not self.engine or step != engine.version.step:
                    raise RefusedError(f"It holds the weights of step {engine.version.step}, not {step}.")
                return await work()

        return in_background(run())

    @rpc.handler
    async def Step(self, chunks):
        header = chunks[0].header
        engine = self.engine_for(header.job_id)
        examples = [
            (example.prompt_ids[0], tuple(example.completion_ids), example.advantage)
            for chunk in chunks
            for example in examples_in(chunk, memoryview(chunk.tokens))
        ]
        self.note("batch", step=header.step, lr=header.lr, examples=examples)

        async def train():
            await self.work(engine, 1)
            rounding = "" if self.world.schedule.exact_replay else f"~{engine.loaded.incarnation[:4]}"
            self._hold(engine, header.step, next_weights(engine.version.hash, header.lr, examples) + rounding)
            self.note("updated", step=header.step, weights=engine.version.hash)
            return pb.StepReply(metrics=_METRICS, weights=self._state(engine).weights)

        if not engine.accepted or engine.accepted[:2] != (header.step, header.batch_hash):
            if header.step != engine.version.step + 1 or (engine.accepted and engine.accepted[0] == header.step):
                raise RefusedError(f"Step {header.step} is out of order, or was taken with another batch.")
            engine.accepted = header.step, header.batch_hash, self._in_turn(engine, header.step - 1, train)
        return await asyncio.shield(engine.accepted[2])

    @rpc.handler
    async def Publish(self, request):
        engine = self.engine_for(request.job_id)
        if request.version != engine.version:
            raise SupersededError(f"The weights of step {request.version.step} are no longer held.")
        await self.work(engine, 0.2)
        self.world.deliver(request.transfer.id or request.transfer_id)
        return pb.PublishReply(sent_bytes=8)

    @rpc.handler
    async def Save(self, request):
        engine = self.engine_for(request.job_id)
        is_repeat = engine.saving and engine.saving[0] == request
        if not is_repeat or (engine.saving[1].done() and not Path(request.folder).is_dir()):
            engine.saving = request, self._in_turn(engine, request.step, lambda: self._write(engine, request))
        return await asyncio.shield(engine.saving[1])

    @rpc.handler
    async def Export(self, request):
        engine = self.engine_for(request.job_id)
        return await asyncio.shield(self._in_turn(engine, request.step, lambda: self._write(engine, request)))

    async def _write(self, engine, request):
        with atomic_write(Path(request.folder)) as aside:
            aside.mkdir()
            (aside / "weights").write_text(engine.version.hash)
            await self.work(engine, 0.5)
            hashes = {"weights": hash_file(aside / "weights")}
            checkpoints.seal(aside, request.step, engine.version.hash, engine.loaded, hashes)
        self.note("wrote", step=request.step, weights=engine.version.hash)
        return pb.WriteReply(weights_hash=engine.version.hash)
