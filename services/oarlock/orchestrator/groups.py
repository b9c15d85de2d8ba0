"""Samples and scores groups of answers, for training and for evaluation alike."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.data.dataset import Record
from oarlock.orchestrator.group_store import key_of
from oarlock.orchestrator.replicas import ReplicaPool, UnsampledError
from oarlock.orchestrator.rewards import RewardPool
from oarlock.orchestrator.source import Context
from oarlock_common.errors import OarlockError
from oarlock_common.points import reached
from oarlock_common.tasks import all_of
from oarlock_protos.v1.common_pb2 import WeightsVersion
from oarlock_protos.v1.reward_pb2 import ScoreReply, Verdict
from oarlock_protos.v1.rollout_pb2 import Completion, GenerateReply, GenerateRequest

log = logging.getLogger(__name__)

_RETRY_S = 2.0


@dataclass
class Group:
    """One prompt's answers. The other lists have an entry for each."""

    record: Record
    replica: str
    seeds: list[int]
    completions: Sequence[Completion]
    weights: Sequence[WeightsVersion]  # All that any answer was sampled by.
    texts: list[str]
    verdicts: list[Verdict]

    @property
    def rewards(self) -> list[float | None]:
        return [verdict.score if verdict.HasField("score") else None for verdict in self.verdicts]


@dataclass(frozen=True)
class Order:
    needed_until: int  # The step whose commit ends the need for these groups.
    temperature: float
    min_version: int


class GroupMaker:
    def __init__(self, context: Context, replicas: ReplicaPool, rewards: RewardPool) -> None:
        self._settings, self._tokens, self._activity = context.settings, context.inputs.tokens, context.activity
        self._replicas, self._rewards, self._store = replicas, rewards, context.groups
        self._sampler = (context.inputs.fingerprints["model"], self._settings.rollout.dtype, self._settings.lora)

    async def make(
        self, order: Order, records: Sequence[Record], seeds: Sequence[list[int]], out_of: int
    ) -> tuple[list[Group], dict[int, str]]:
        """A group for each prompt, with an answer for each of its seeds; and the rows that no replica could sample.

        Raises if those are over half of `out_of`, so that broken engines do not use up the data.
        """
        skipped: dict[int, str] = {}

        async def make_one(record: Record, seeds: list[int]) -> Group | None:
            try:
                return await self._make_one(order, record, seeds)
            except UnsampledError as error:
                skipped[record.row] = f"Row {record.row} (from 0) {error}"
                if len(skipped) > out_of / 2:
                    raise OarlockError(
                        f"{len(skipped)} prompt(s) could not be sampled. {skipped[record.row]}"
                    ) from None
                log.warning("%s It is skipped.", skipped[record.row])
                return None

        groups = await all_of(make_one(*pair) for pair in zip(records, seeds, strict=True))
        return [group for group in groups if group], skipped

    async def _make_one(self, order: Order, record: Record, seeds: list[int]) -> Group:
        """The answers are stored as they arrive, and so are their verdicts."""
        prompt_ids = record.encoded.sequences[0].ids
        room = (self._settings.data.max_length or 0) - len(prompt_ids)
        request = GenerateRequest(
            prompt_ids=prompt_ids,
            seeds=seeds,
            max_new_tokens=min(self._settings.rollout.max_new_tokens, room),
            temperature=order.temperature,
            stop_token_ids=self._tokens.stop_ids,
            min_version=order.min_version,
        )
        key, request.job_id = key_of(self._sampler, request.SerializeToString()), self._activity.job_id
        if stored := self._store.get(key):
            replica, reply = stored[0], GenerateReply.FromString(stored[1])
        else:
            replica, reply = await self._replicas.generate(request)
            self._store.put(key, order.needed_until, replica, reply.SerializeToString())
        texts = [self._tokens.decode(completion.token_ids) for completion in reply.completions]
        verdicts = await self._score(order, key, record.encoded.arguments_json, texts)
        reached("group_stored", step=order.needed_until, row=record.row)
        return Group(record, replica, seeds, reply.completions, reply.weights, texts, verdicts)

    async def _score(self, order: Order, group_key: bytes, arguments_json: str, texts: list[str]) -> list[Verdict]:
        key = key_of(group_key, self._rewards.version, arguments_json, texts)
        if stored := self._store.get(key):
            return list(ScoreReply.FromString(stored[1]).verdicts)
        verdicts = await self._rewards.score(arguments_json, texts)
        if all(verdict.HasField("score") for verdict in verdicts):
            self._store.put(key, order.needed_until, "", ScoreReply(verdicts=verdicts).SerializeToString())
        return verdicts

    async def insist_on_verdicts(self, groups: list[Group], out_of: int) -> None:
        """Holds the batch back while too much of it has no verdict, so that an outage does not use up the data."""
        limits = self._settings.reward
        assert limits
        total, deadline = sum(len(group.verdicts) for group in groups), time.monotonic() + limits.patience_s
        announced = False
        while errors := [v.error for group in groups for v in group.verdicts if not v.HasField("score")]:
            problem = f"{len(errors)} of {total} answers have no verdict. The first: {errors[0]}"
            if len(errors) <= limits.max_failure_share * out_of:
                log.warning("%s", problem)
                break
            if time.monotonic() >= deadline:
                raise OarlockError(
                    f"{problem}\nMend the reward, or raise reward.max_failure_share or reward.patience_s."
                )
            if not announced:
                log.warning("%s\nTrying again for up to %g s.", problem, limits.patience_s)
            announced = True
            self._activity.hold("verdicts", f"the reward: {problem}")
            await asyncio.sleep(_RETRY_S)
            await all_of(map(self._score_again, groups))
        self._activity.hold("verdicts", "")

    async def _score_again(self, group: Group) -> None:
        if failed := [index for index, reward in enumerate(group.rewards) if reward is None]:
            verdicts = await self._rewards.score(group.record.encoded.arguments_json, [group.texts[i] for i in failed])
            for index, verdict in zip(failed, verdicts, strict=True):
                group.verdicts[index] = verdict
