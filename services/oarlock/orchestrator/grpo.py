"""GRPO's batch source: samples groups of answers, scores them, and compares each with its own group."""

import asyncio
import json
import statistics

from oarlock.data.dataset import Record
from oarlock.orchestrator.advantages import group_advantages, is_tied
from oarlock.orchestrator.batch_log import Sample
from oarlock.orchestrator.groups import Group, GroupMaker, Order
from oarlock.orchestrator.ledger import Metrics
from oarlock.orchestrator.replicas import ReplicaPool
from oarlock.orchestrator.rewards import RewardPool
from oarlock.orchestrator.source import BatchSource, Context, Made, count, describe_updates
from oarlock.orchestrator.summaries import accuracy, summarise
from oarlock_common.seeds import derive_seed
from oarlock_common.settings import JobSettings
from oarlock_common.tasks import all_of
from oarlock_protos.v1.common_pb2 import Job, WeightsManifest


class GrpoSource(BatchSource):
    goal = ("reward", 1)
    keeps_tokens = True

    def __init__(self, context: Context) -> None:
        settings, inputs, learner = context.settings, context.inputs, context.learner
        super().__init__(context, ahead=settings.rollout.max_staleness or 0)
        registry, activity = context.registry, context.activity
        names = inputs.train.argument_names & (inputs.held_out or inputs.train).argument_names
        self._replicas = ReplicaPool(registry, settings, activity, learner, context.metrics)
        self._rewards = RewardPool(registry, settings, activity, inputs.scorer, names)
        self._maker = GroupMaker(context, self._replicas, self._rewards)
        self._may_load = asyncio.Event()
        self._full_batch = min(settings.train.batch_size, len(inputs.train))

    def describe_step(self) -> str:
        return describe_step(self._settings, self._full_batch)

    async def check(self) -> None:
        await self._rewards.loaded.wait()

    def load(self, job: Job) -> None:
        self._replicas.job = job
        self._may_load.set()

    def publish(self, weights: WeightsManifest, base: WeightsManifest) -> None:
        self._replicas.publish(weights, base)

    async def run(self) -> None:
        async def replicas() -> None:
            await self._may_load.wait()
            await self._replicas.run()

        await all_of([self._rewards.run(), replicas()])

    async def make(self, step: int, epoch: int, records: list[Record]) -> Made:
        seed, rollout = self._settings.seed, self._settings.rollout
        seeds = [[derive_seed(seed, "sample", step, r.row, i) for i in range(rollout.group_size)] for r in records]
        order = Order(step, rollout.temperature, min_version=max(0, step - 1 - self._ahead))
        groups, skipped = await self._maker.make(order, records, seeds, out_of=self._full_batch)
        # Against a full batch, or one unscorable row at the end of an epoch would look like an outage.
        await self._maker.insist_on_verdicts(groups, out_of=self._full_batch * rollout.group_size)
        samples = [sample for number, group in enumerate(groups) for sample in self._samples(group, number, epoch)]
        metrics = {
            **summarise(groups),
            "logprob_gap": None,  # The learner's replaces it, if any token has no lag.
            "reward_version": self._rewards.version,
            "tied_groups": statistics.fmean(is_tied(group.rewards) for group in groups) if groups else None,
            "staleness": step - 1 - min((min(s.versions) for s in samples if s.versions), default=step - 1),
        }
        return Made(samples, metrics, skipped)

    def _samples(self, group: Group, number: int, epoch: int) -> list[Sample]:
        record, rewards = group.record, group.rewards
        prompt = record.encoded.arguments["prompt"]
        advantages = group_advantages(rewards, self._settings.loss.normalize_advantages)
        return [
            Sample(
                row=record.row,
                epoch=epoch,
                group=number,
                prompt_ids=record.encoded.sequences[0].ids,
                completion_ids=list(completion.token_ids),
                cut_off=completion.cut_off,
                sampler_logprobs=list(completion.logprobs),
                versions=list(completion.versions),
                advantage=advantages[i],
                prompt=prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=str),
                completion=group.texts[i],
                reward=rewards[i],
                reward_error=group.verdicts[i].error or None,
                seed=group.seeds[i],
                replica=group.replica,
                weights=[f"{version.step}:{version.hash}" for version in group.weights],
            )
            for i, completion in enumerate(group.completions)
        ]

    async def evaluate(self, step: int) -> Metrics:
        held_out, options = self._context.inputs.held_out, self._settings.eval
        assert held_out
        records = self.usable(
            await asyncio.to_thread(held_out.take, range(len(held_out))), held_out.name, held_out.census
        )
        seeds = [[derive_seed(self._settings.seed, "eval", r.row, i) for i in range(options.samples)] for r in records]
        order = Order(step + 1, options.temperature, min_version=step)
        groups, _ = await self._maker.make(order, records, seeds, out_of=len(records) - 1)
        await self._maker.insist_on_verdicts(groups, out_of=len(groups) * options.samples)

        def figures(chosen: list[Group]) -> Metrics:
            return {
                "rows": len(chosen),
                **summarise(chosen),
                **accuracy([g.rewards for g in chosen], options.pass_score),
            }

        sources = dict.fromkeys(group.record.source for group in groups)
        by_source = {source: figures([g for g in groups if g.record.source == source]) for source in sources}
        return {**figures(groups), "by_source": by_source}


def describe_step(settings: JobSettings, prompts: int) -> str:
    """Such as "256 prompts x 5 = 1280 samples, 2 updates a step"."""
    group, updates = settings.rollout.group_size, describe_updates(settings.train, prompts)
    return f"{count(prompts, 'prompt')} x {group} = {count(prompts * group, 'sample')}, {updates}"
