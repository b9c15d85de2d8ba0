"""GRPO's batch source: samples groups of answers, scores them, and compares each with its own group."""

import asyncio
import json
import statistics

from oarlock.data.order import Cursor, DataOrder
from oarlock.data.prompts import PromptSet
from oarlock.orchestrator.advantages import group_advantages, is_tied
from oarlock.orchestrator.batch_log import Sample
from oarlock.orchestrator.groups import Group, GroupMaker, summarise
from oarlock.orchestrator.ledger import Metrics
from oarlock.orchestrator.replicas import ReplicaPool
from oarlock.orchestrator.source import Batch
from oarlock_common.seeds import derive_seed
from oarlock_common.settings import JobSettings
from oarlock_protos.v1.common_pb2 import WeightsManifest


class GrpoSource:
    def __init__(
        self,
        settings: JobSettings,
        train: PromptSet,
        held_out: PromptSet | None,
        order: DataOrder,
        cursor: Cursor,
        last_step: int,
        maker: GroupMaker,
        replicas: ReplicaPool,
        reward_version: str,
    ) -> None:
        self._settings, self._train, self._held_out = settings, train, held_out
        self._order, self._cursor, self._last_step = order, cursor, last_step
        self._maker, self._replicas, self._reward_version = maker, replicas, reward_version
        self._under_way: dict[int, asyncio.Task[Batch]] = {}

    def publish(self, weights: WeightsManifest) -> None:
        self._replicas.publish(weights)

    async def batch(self, step: int) -> Batch:
        """Also starts on the batches after it, as far ahead as `max_staleness` allows.

        A step has its own rows and waits for all of them, so slow answers are never pushed to a later step.
        """
        ahead = self._settings.rollout.max_staleness or 0
        for upcoming in range(step, min(step + ahead, self._last_step) + 1):
            if upcoming not in self._under_way:
                epoch = self._cursor.epoch
                indices, self._cursor = self._order.take(self._cursor)
                work = self._make(upcoming, indices, epoch, self._cursor, min_version=max(0, upcoming - 1 - ahead))
                self._under_way[upcoming] = asyncio.create_task(work)
        return await self._under_way.pop(step)

    async def _make(self, step: int, indices: list[int], epoch: int, cursor: Cursor, min_version: int) -> Batch:
        seed, rollout = self._settings.seed, self._settings.rollout
        prompts = [self._train[index] for index in indices]
        seeds = [[derive_seed(seed, "sample", step, p.row, i) for i in range(rollout.group_size)] for p in prompts]
        groups = await self._maker.make(prompts, seeds, rollout.temperature, min_version)
        samples = [sample for number, group in enumerate(groups) for sample in self._samples(group, number, epoch)]
        metrics = {
            "epoch": epoch,
            **summarise(groups),
            "reward_version": self._reward_version,
            "tied_groups": statistics.fmean(is_tied(group.rewards) for group in groups),
            "staleness": step - 1 - min(min(sample.versions, default=step - 1) for sample in samples),
        }
        return Batch(samples, [prompt.row for prompt in prompts], cursor, metrics)

    def _samples(self, group: Group, number: int, epoch: int) -> list[Sample]:
        rewards, prompt = group.rewards, group.prompt.arguments["prompt"]
        advantages = group_advantages(rewards, self._settings.loss.normalize_advantages)
        return [
            Sample(
                row=group.prompt.row,
                epoch=epoch,
                group=number,
                prompt=prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=str),
                completion=group.texts[i],
                reward=rewards[i],
                reward_error=group.verdicts[i].error or None,
                advantage=advantages[i],
                cut_off=completion.cut_off,
                seed=group.seeds[i],
                replica=group.replica,
                prompt_ids=group.prompt.token_ids,
                completion_ids=list(completion.token_ids),
                sampler_logprobs=list(completion.logprobs),
                versions=list(completion.versions),
            )
            for i, completion in enumerate(group.completions)
        ]

    async def evaluate(self, step: int) -> Metrics:
        assert self._held_out
        prompts = [self._held_out[index] for index in range(len(self._held_out))]
        seeds = [[derive_seed(self._settings.seed, "eval", prompt.row)] for prompt in prompts]
        return summarise(await self._maker.make(prompts, seeds, self._settings.eval.temperature, min_version=step))

    def close(self) -> None:
        for task in self._under_way.values():
            if not task.cancel() and not task.cancelled():
                task.exception()  # The job is ending for another reason; this marks the error as seen.
