"""Samples and scores groups of answers, for training and for evaluation alike."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.data.dataset import Record
from oarlock.data.tokens import Tokens
from oarlock.orchestrator.activity import Activity
from oarlock.orchestrator.replicas import ReplicaPool
from oarlock.orchestrator.rewards import RewardPool
from oarlock_common.errors import OarlockError
from oarlock_common.settings import JobSettings
from oarlock_common.tasks import all_of
from oarlock_protos.v1.reward_pb2 import Verdict
from oarlock_protos.v1.rollout_pb2 import Completion, GenerateRequest

log = logging.getLogger(__name__)

_RETRY_S = 2.0


@dataclass
class Group:
    """One prompt's answers. The lists have an entry for each."""

    record: Record
    replica: str
    seeds: list[int]
    completions: Sequence[Completion]
    texts: list[str]
    verdicts: list[Verdict]

    @property
    def rewards(self) -> list[float | None]:
        return [verdict.score if verdict.HasField("score") else None for verdict in self.verdicts]


class GroupMaker:
    def __init__(
        self, settings: JobSettings, tokens: Tokens, replicas: ReplicaPool, rewards: RewardPool, activity: Activity
    ) -> None:
        self._settings, self._tokens, self._activity = settings, tokens, activity
        self._replicas, self._rewards = replicas, rewards

    async def make(
        self, records: Sequence[Record], seeds: Sequence[list[int]], temperature: float, min_version: int
    ) -> list[Group]:
        """A group for each prompt, with an answer for each of its seeds. Each is scored as soon as it is sampled."""
        work = (self._make_one(*pair, temperature, min_version) for pair in zip(records, seeds, strict=True))
        return await all_of(work)

    async def _make_one(self, record: Record, seeds: list[int], temperature: float, min_version: int) -> Group:
        prompt_ids = record.encoded.sequences[0].ids
        room = (self._settings.data.max_length or 0) - len(prompt_ids)
        request = GenerateRequest(
            job_id=self._activity.job_id,
            prompt_ids=prompt_ids,
            seeds=seeds,
            max_new_tokens=min(self._settings.rollout.max_new_tokens, room),
            temperature=temperature,
            stop_token_ids=self._tokens.stop_ids,
            min_version=min_version,
        )
        replica, completions = await self._replicas.generate(request)
        texts = [self._tokens.decode(completion.token_ids) for completion in completions]
        return Group(
            record, replica, seeds, completions, texts, await self._rewards.score(record.encoded.arguments_json, texts)
        )

    async def insist_on_verdicts(self, groups: list[Group], out_of: int) -> None:
        """Holds the batch back while too much of it has no verdict, so that an outage does not use up the data."""
        limits = self._settings.reward
        assert limits
        total, deadline = sum(len(group.verdicts) for group in groups), time.monotonic() + limits.patience_s
        while errors := [v.error for group in groups for v in group.verdicts if not v.HasField("score")]:
            problem = f"{len(errors)} of {total} answers have no verdict. The first: {errors[0]}"
            if len(errors) <= limits.max_failure_share * out_of:
                log.warning("%s", problem)
                break
            if time.monotonic() >= deadline:
                raise OarlockError(
                    f"{problem}\nMend the reward, or raise reward.max_failure_share or reward.patience_s."
                )
            if not self._activity.held_by:
                log.warning("%s\nTrying again for up to %g s.", problem, limits.patience_s)
            self._activity.held_by = f"the reward: {problem}"
            await asyncio.sleep(_RETRY_S)
            await all_of(map(self._score_again, groups))
        self._activity.held_by = ""

    async def _score_again(self, group: Group) -> None:
        if failed := [index for index, reward in enumerate(group.rewards) if reward is None]:
            verdicts = await self._rewards.score(group.record.encoded.arguments_json, [group.texts[i] for i in failed])
            for index, verdict in zip(failed, verdicts, strict=True):
                group.verdicts[index] = verdict
