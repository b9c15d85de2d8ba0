"""The client of a remote reward server that speaks OpenRLHF's HTTP protocol."""

import json

from pydantic import Field

from oarlock_common.config.section import Int
from oarlock_common.tasks import all_of
from oarlock_protos.v1.reward_pb2 import AddScorerReply, Part, ScoreRequest, Verdict
from oarlock_reward import results
from oarlock_reward.options import read_options
from oarlock_reward.remote.calls import RemoteOptions
from oarlock_reward.remote.endpoint import Endpoint
from oarlock_reward.samples import Sample, samples_of
from oarlock_reward.workers.handler import Unusable


class HttpOptions(RemoteOptions):
    batch_size: Int = Field(default=64, ge=1)


class HttpReward:
    def __init__(self, part: Part) -> None:
        self._options = read_options(HttpOptions, json.loads(part.options_json or "{}"))
        self._url, self._endpoint = part.target, Endpoint(part.target, self._options)

    async def start(self) -> AddScorerReply:
        description = f"OpenRLHF's protocol at {self._url.partition('?')[0]}"
        return AddScorerReply(description=description, concurrency=self._options.max_concurrent, needs_query=True)

    async def score(self, request: ScoreRequest) -> list[Verdict]:
        samples = samples_of(request)
        size = self._options.batch_size
        batches = await all_of(self._score(samples[start : start + size]) for start in range(0, len(samples), size))
        return [verdict for batch in batches for verdict in batch]

    async def _score(self, samples: list[Sample]) -> list[Verdict]:
        body = {
            "query": [sample.sent.query for sample in samples],
            "prompts": [sample.sent.rendered_prompt for sample in samples],
            "labels": [sample.row.get("answer") for sample in samples],
        }
        try:
            return results.openrlhf_verdicts(await self._endpoint.ask(self._url, body), len(samples))
        except Unusable as error:
            return [Verdict(error=str(error)) for _ in samples]

    async def stop(self) -> None:
        await self._endpoint.close()
