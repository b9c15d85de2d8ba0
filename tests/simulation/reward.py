"""A reward service whose versions give different scores, and which now and then fails to score a completion."""

import zlib

from oarlock_common.errors import InputError, RefusedError
from oarlock_common.serving import rpc
from oarlock_protos.v1 import reward_pb2 as pb
from tests.simulation.worker import Worker

_FAILURE_RATE = 0.04


def score(version, first_token):
    """From few values, so that some groups are tied."""
    return zlib.crc32(f"{first_token} {version}".encode()) % 5 + len(version) / 64


class Reward(Worker):
    name = "Reward"
    unload_reply = pb.UnloadRewardReply

    @rpc.handler
    async def Load(self, request):
        async def start():
            await self.start_engine(request, versions=set())
            return pb.LoadRewardReply()

        return await self.load(
            request.job_id, start, lambda: pb.LoadRewardReply() if request == self.engine.job else None
        )

    @rpc.handler
    async def Add(self, request):
        engine, version = self.engine_for(request.job_id), request.scorer.version
        if version not in engine.versions:
            await self.work(engine, 0.3)
            if version == "broken":
                raise InputError("The reward cannot be imported.")
            engine.versions.add(version)
        return pb.AddScorerReply(concurrency=2)

    @rpc.handler
    async def Keep(self, request):
        self.engine_for(request.job_id).versions &= set(request.versions)
        return pb.KeepScorersReply()

    @rpc.handler
    async def Score(self, request):
        engine = self.engine_for(request.job_id)
        if request.version not in engine.versions:
            raise RefusedError(f"The reward {request.version!r} is not loaded here.")
        await self.work(engine, 0.3)
        tokens = [sample.completion_ids[0] for sample in request.samples]
        scores = {token: score(request.version, token) for token in tokens if self.world.rng.random() > _FAILURE_RATE}
        self.note("scored", version=request.version, scores=scores)
        verdicts = [pb.Verdict(score=scores[each]) if each in scores else pb.Verdict(error="raised") for each in tokens]
        return pb.ScoreReply(verdicts=verdicts, version=request.version)
