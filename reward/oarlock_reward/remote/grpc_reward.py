"""The client of a custom gRPC reward server, which implements `Score` of reward.proto."""

import json
from typing import Any
from urllib.parse import urlsplit

import grpc

from oarlock_common.serving import rpc
from oarlock_protos.v1.reward_pb2 import AddScorerReply, Part, ScoreRequest, Verdict
from oarlock_protos.v1.reward_pb2_grpc import RewardStub
from oarlock_reward import results
from oarlock_reward.options import read_options
from oarlock_reward.remote.calls import Calls, RemoteOptions, TransientError
from oarlock_reward.workers.handler import Unusable

_TRANSIENT = ("UNAVAILABLE", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "ABORTED", "CANCELLED")


class GrpcReward:
    def __init__(self, part: Part) -> None:
        self._options = read_options(RemoteOptions, json.loads(part.options_json or "{}"))
        self._url, self._calls = urlsplit(part.target), Calls(self._options)
        self._channel: Any = None

    async def start(self) -> AddScorerReply:
        address = f"dns:///{self._url.netloc}"
        if self._url.scheme == "grpcs":
            self._channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(), rpc.CHANNEL_OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(address, rpc.CHANNEL_OPTIONS)
        self._stub = RewardStub(self._channel)
        description = f"gRPC at {self._url.netloc}"
        return AddScorerReply(description=description, concurrency=self._options.max_concurrent, needs_query=True)

    async def score(self, request: ScoreRequest) -> list[Verdict]:
        try:
            verdicts = await self._calls.make(lambda: self._attempt(request))
            return [self._checked(verdict) for verdict in results.one_each(verdicts, len(request.samples))]
        except Unusable as error:
            return [Verdict(error=str(error)) for _ in request.samples]

    async def _attempt(self, request: ScoreRequest) -> list[Verdict]:
        metadata = [("authorization", f"Bearer {self._calls.key}")] if self._calls.key else []
        try:
            return list((await self._stub.Score(request, metadata=metadata)).verdicts)
        except grpc.aio.AioRpcError as error:
            problem = f"{error.code().name}: {self._calls.quoted(error.details() or '')}"
            raise (
                TransientError(problem) if error.code().name in _TRANSIENT else Unusable(f"answered {problem}")
            ) from None

    def _checked(self, given: Verdict) -> Verdict:
        if given.HasField("score") and not (given.error or given.abstained):
            verdict = results.number_verdict(given.score)
        else:
            reason = self._calls.quoted(given.error) or "no reason was given"
            verdict = Verdict(error=f"gave no score: {reason}", abstained=given.abstained)
        verdict.extras.update(results.numeric_metrics(given.extras))
        return verdict

    async def stop(self) -> None:
        if self._channel:
            await self._channel.close()
