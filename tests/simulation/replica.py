"""A rollout replica that never samples the same token twice, so that a trained token can be traced to its weights."""

import asyncio
import time

from oarlock_common.errors import RefusedError, SupersededError, UnavailableError, VerificationError
from oarlock_common.serving import rpc
from oarlock_common.tasks import to_the_end
from oarlock_protos.v1 import rollout_pb2 as pb
from tests.simulation.worker import Worker

_STALL_S = 4


class Replica(Worker):
    """It keeps the contract of rollout.proto. A completion under way goes on with new weights."""

    name = "Rollout"

    def __init__(self, world, name, process):
        super().__init__(world, name, process)
        self.info.host = f"machine-{int(name.rpartition('-')[2]) % (world.schedule.machines or 1)}"

    @rpc.handler
    async def Load(self, request):
        reply = pb.LoadRolloutReply(
            weights_endpoint=self.info.address, max_sequences=4, protocol=self.world.schedule.protocol
        )

        async def start():
            await self.start_engine(
                request.job, gate=asyncio.Lock(), receiving=asyncio.Lock(), verified=None, is_corrupt=False
            )
            return reply

        def kept():
            return reply if request.job == self.engine.job and not request.restart else None

        return await self.load(request.job.id, start, kept)

    def corrupt(self):
        """Every weight sync fails its verification, until the engine is started again."""
        if self.engine:
            self.engine.is_corrupt = True

    @rpc.handler
    async def ReceiveWeights(self, request):
        engine, version = self.engine_for(request.job_id), request.weights.version
        async with engine.receiving:
            if request.from_own_copy and engine.verified and engine.verified.version == version:
                reply = pb.ReceiveWeightsReply(verification=engine.verified)
            elif await self._stage(engine, request):
                reply = await to_the_end(self._change_weights(engine, version, request.probe_limit))
            else:
                reply = pb.ReceiveWeightsReply(out_of_reach=True)
            kept = self.world.shared_memory.get(self.process)
            reply.kept_hash = kept.hash if kept and request.weights.protocol else ""
            return reply

    async def _stage(self, engine, request):
        """Returns whether the request's sources have the version."""
        version, copies, machines = request.weights.version, self.world.shared_memory, self.world.schedule.machines
        if request.from_own_copy and copies.get(self.process) == version:
            return True
        if request.from_shared_memory:
            owner = request.weights.shared.name
            is_near = owner.startswith("rollout") or not machines
            return is_near and any(p.name == owner and p.is_alive and held == version for p, held in copies.items())
        if request.from_own_copy or (request.from_model_folder and self.world.schedule.seed % 2):
            return False
        if not request.from_model_folder:
            transfer = self.world.transfers.setdefault(request.transfer.id or request.transfer_id, asyncio.Future())
            if not (await asyncio.wait([transfer], timeout=_STALL_S))[0]:
                raise UnavailableError("The weight channel stalled.")
        await self.work(engine, 0.05)
        copies[self.process] = version
        return True

    @rpc.handler
    async def RelayWeights(self, request):
        engine, deadline = self.engine_for(request.job_id), time.monotonic() + 2 * _STALL_S
        while (held := self.world.shared_memory.get(self.process)) != request.version:
            if held and held.step > request.version.step:
                raise SupersededError("It no longer holds those weights.")
            if time.monotonic() > deadline:
                raise UnavailableError("Those weights have not come to it.")
            await self.work(engine, 0.3)
        if request.HasField("transfer"):
            await self.work(engine, 0.1)
            self.note("relayed", step=request.version.step)
            self.world.deliver(request.transfer.id)
        return pb.RelayWeightsReply(shared={"name": self.process.name})

    async def _change_weights(self, engine, version, limit):
        async with engine.gate:
            engine.verified = None
            await self.work(engine, 0.2)
            if engine.is_corrupt:
                raise VerificationError(f"It does not hold the weights of step {version.step}.")
            engine.verified = pb.Verification(version=version, compared=1, limit=limit)
            return pb.ReceiveWeightsReply(verification=engine.verified)

    @rpc.handler
    async def Generate(self, request):
        engine, row = self.engine_for(request.job_id), request.prompt_ids[0]
        reply = pb.GenerateReply(completions=[pb.Completion() for _ in request.seeds])
        for _ in range(request.max_new_tokens):
            async with engine.gate:
                verified = engine.verified
            if not verified or verified.version.step < request.min_version:
                raise RefusedError(f"It has no verified weights of step {request.min_version} or later.")
            self._add_token(reply, verified, row, tuple(request.seeds))
            await self.work(engine, 0.5)
            if row == self.world.schedule.bad_row:
                self.fail(error := UnavailableError("The engine crashed on a prompt."))
                raise error
        return reply

    def _add_token(self, reply, verified, row, seeds):
        version = verified.version
        tokens = [next(self.world.tokens) for _ in seeds]
        self.note("sampled", row=row, tokens=tokens, step=version.step, weights=version.hash, seeds=seeds)
        for completion, token in zip(reply.completions, tokens, strict=True):
            completion.MergeFrom(pb.Completion(token_ids=[token], logprobs=[-1], versions=[version.step]))
        if version not in reply.weights:
            reply.weights.append(version)
            reply.verifications.append(verified)

    @rpc.handler
    async def Sleep(self, request):
        await self.work(self.engine_for(request.job_id), 0.1)
        return pb.SleepReply()
