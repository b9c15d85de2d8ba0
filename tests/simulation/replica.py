"""A rollout replica that never samples the same token twice, so that a trained token can be traced to its weights."""

import asyncio

from oarlock_common.errors import RefusedError, UnavailableError, VerificationError
from oarlock_common.serving import rpc
from oarlock_common.tasks import to_the_end
from oarlock_protos.v1 import rollout_pb2 as pb
from tests.simulation.worker import Worker

_STALL_S = 4


class Replica(Worker):
    """It keeps the contract of rollout.proto. A completion under way goes on with new weights."""

    name = "Rollout"

    @rpc.handler
    async def Load(self, request):
        reply = pb.LoadRolloutReply(weights_endpoint=self.info.address, max_sequences=4)

        async def start():
            await self.start_engine(request.job, gate=asyncio.Lock(), verified=None, is_corrupt=False)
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
        if not request.from_shared_memory:
            transfer = self.world.transfers.setdefault(request.transfer_id, asyncio.Future())
            if not (await asyncio.wait([transfer], timeout=_STALL_S))[0]:
                raise UnavailableError("The weight channel stalled.")
        elif not any(learner.is_alive and held == version for learner, held in self.world.shared_memory.items()):
            return pb.ReceiveWeightsReply(out_of_reach=True)
        return await to_the_end(self._change_weights(engine, version, request.probe_limit))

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
