"""The batch source for RL: samples groups of completions, scores them, and computes their advantages."""

import asyncio
import json
import logging
import statistics

from oarlock.data.order import Cursor
from oarlock.jobs.scorers import load_request
from oarlock.orchestrator.rl.advantages import advantages
from oarlock.orchestrator.rl.dynamic_sampling import DynamicSampling, require_metric
from oarlock.orchestrator.rl.group_maker import GroupMaker, Outcome, collect
from oarlock.orchestrator.rl.groups import FROM_ENVIRONMENT, Group, GroupRequest, score_of
from oarlock.orchestrator.rl.kl_control import kl_coef
from oarlock.orchestrator.rl.logprob_gap import GapLimits, check_gaps
from oarlock.orchestrator.rl.prompts import Prompts
from oarlock.orchestrator.rl.scoring import describe_missing
from oarlock.orchestrator.rl.shadow import Shadow
from oarlock.orchestrator.rl.summaries import accuracy, sizes, summarize
from oarlock.orchestrator.rl.swaps import Swaps
from oarlock.orchestrator.sources.base import Batch, BatchSource, Context, count, describe_updates
from oarlock.orchestrator.workers.replicas import ReplicaPool
from oarlock.orchestrator.workers.rewards import RewardPool
from oarlock.orchestrator.workers.verification import Verifications
from oarlock.state.batch_log import Sample
from oarlock.state.ledger import Metrics
from oarlock_common.algorithms.estimators import is_tied
from oarlock_common.config.sampling import sampling_params
from oarlock_common.config.settings import JobSettings
from oarlock_common.seeds import derive_seed
from oarlock_common.tasks import all_of
from oarlock_protos.v1.common_pb2 import Job, WeightsManifest
from oarlock_protos.v1.orchestrator_pb2 import ChangeRewardReply
from oarlock_protos.v1.reward_pb2 import Scorer

log = logging.getLogger(__name__)

_TIED = "Its group was tied, and another prompt took its place."


class SampledSource(BatchSource):
    goal = ("reward", 1)
    keeps_tokens = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings = context.settings
        inputs = context.inputs
        registry = context.registry
        activity = context.activity
        assert settings.reward
        both = (inputs.train, inputs.held_out or inputs.train)
        names = both[0].argument_names & both[1].argument_names
        sources = both[0].sources | both[1].sources
        load = load_request(activity.job_id, settings.reward, names, sources, inputs.environment)
        verifications = Verifications(context.ledger, settings)
        self._replicas = ReplicaPool(registry, settings, activity, context.learner, context.metrics, verifications)
        self._gap_limits = GapLimits(settings)
        self._rewards = RewardPool(registry, settings, activity, load, context.reward)
        self._maker = GroupMaker(context, self._replicas, self._rewards)
        self._prompts = Prompts(context, self._maker)
        self._dynamic_sampling = DynamicSampling(settings.rollout)
        self._scoring = self._maker.scoring
        self._swaps, self._shadow = Swaps(context, self._rewards, self._scoring), Shadow(context, self._scoring)
        self._may_load = asyncio.Event()
        self._full_batch = min(settings.train.batch_size, len(inputs.train))
        self._ends: dict[int, Cursor] = {}  # The cursor after each of the last two steps.

    def describe_step(self) -> str:
        return describe_step(self._settings, self._full_batch)

    async def check(self) -> None:
        self.check_step(self._context.ledger.last_metrics())  # What stopped the job also stops its resume.
        await self._rewards.active.loaded.wait()
        log.info("Reward %s (%s)", self._rewards.active.version, self._rewards.active.traits.description)

    def load(self, job: Job) -> None:
        self._replicas.job = job
        self._may_load.set()

    def publish(self, weights: WeightsManifest, base: WeightsManifest) -> None:
        self._gap_limits.note(weights)
        self._replicas.publish(weights, base)

    def check_step(self, metrics: Metrics) -> None:
        check_gaps(metrics, self._settings.rollout.max_logprob_gap)

    async def change_reward(self, action: str, scorer: Scorer) -> ChangeRewardReply:
        return await self._swaps.change(action, scorer)

    async def run(self) -> None:
        async def replicas() -> None:
            await self._may_load.wait()
            await self._replicas.run()

        await all_of([self._rewards.run(), replicas(), self._shadow.run()])

    async def close(self) -> None:
        self._swaps.end()
        await self._prompts.close()

    def _start_of(self, step: int) -> Cursor:
        return self._ends.get(step - 1, self._context.cursor)

    def prepare(self, step: int) -> None:
        self._prompts.draw(step, self._start_of(step))

    async def batch(self, step: int) -> Batch:
        start = self._start_of(step)
        self._prompts.forget_before(start)
        outcomes, end, version = await self._fill(step, start)
        self._ends = {step - 1: start, step: end}
        groups = [outcome.group for outcome in outcomes if outcome.group]
        trained = [group for group in groups if not self._dynamic_sampling.is_replaced(group)]
        if step == 1:
            require_metric(self._settings.rollout, (verdict for group in groups for verdict in group.verdicts))
        self._dynamic_sampling.check(step, len(trained), len(groups) - len(trained))
        self._swaps.seal(step, groups)
        self._shadow.offer(step, self._swaps.shadow, version, groups)
        if missing := describe_missing(groups):
            log.warning("%s", missing)
        return self._batch(step, start.epoch, end, version, outcomes, trained)

    async def _fill(self, step: int, start: Cursor) -> tuple[list[Outcome], Cursor, str]:
        """Samples until the batch is full. Returns the outcomes, the cursor after them, and the reward's version."""
        wanted = batch_size = self._settings.train.batch_size
        while True:
            pending, end = self._prompts.draw(step, start, wanted)
            self._prompts.draw_ahead(step, end)
            # Against a full batch, or one bad row at the end of an epoch would look like an outage.
            rows = max(self._full_batch, len(pending))
            outcomes = await collect(map(asyncio.shield, pending), out_of=rows)
            groups = [outcome.group for outcome in outcomes if outcome.group]
            version = await self._scoring.settle(groups, out_of=rows * self._settings.rollout.group_size)
            needed = self._dynamic_sampling.prompts_needed(outcomes, batch_size)
            if needed == wanted or (needed > len(outcomes) and end.epoch > start.epoch):
                return outcomes, end, version
            wanted = needed

    def _batch(
        self, step: int, epoch: int, end: Cursor, version: str, outcomes: list[Outcome], trained: list[Group]
    ) -> Batch:
        train = self._context.inputs.train
        records = [outcome.record for outcome in outcomes]
        self.usable(records, train.name, train.stats)
        groups = [outcome.group for outcome in outcomes if outcome.group]
        lost = {each.record.row: each.given_up or each.record.note for each in outcomes if not each.group}
        replaced = {group.record.row: _TIED for group in set(groups) - set(trained)}
        samples = [s for number, group in enumerate(trained) for s in self._samples(group, number, epoch)]
        oldest = min((v for s in samples for v in set(s.versions) - {FROM_ENVIRONMENT}), default=step - 1)
        metrics = {
            "epoch": epoch,
            "cut_rows": 0,
            "dropped_rows": len(lost),
            **summarize(groups),
            **sizes(trained),
            "logprob_gap": None,  # The learner's value replaces it, if any token is on-policy.
            "reward_version": version,
            "tied_groups": statistics.fmean(is_tied(group.rewards) for group in groups) if groups else None,
            **({"replaced_groups": len(replaced)} if self._settings.rollout.replace_tied else {}),
            "staleness": step - 1 - oldest,
            **self._gap_limits.of_step(step, samples, step - 1 - oldest),
            **self._replicas.meter.read(),
        }
        if self._settings.kl.in_reward:
            metrics["kl_coef"] = kl_coef(self._settings.kl, self._context.ledger.intent(step - 1))
        return Batch(samples, [group.record.row for group in trained], lost | replaced, end, metrics)

    def _samples(self, group: Group, number: int, epoch: int) -> list[Sample]:
        group_advantages = advantages(
            group.rewards, [len(completion.sampled_ids) for completion in group.completions], self._settings.loss
        )
        prompt = group.prompt
        arguments = group.record.encoded.arguments_json
        return [
            Sample(
                row=group.record.row,
                epoch=epoch,
                group=number,
                **completion.prompt.as_prompt(),
                completion_ids=completion.token_ids,
                cut_off=completion.cut_off,
                trained=completion.trained,
                sampler_logprobs=completion.logprobs,
                versions=completion.versions,
                advantage=advantage,
                no_verdict=score_of(verdict) is None,
                prompt=prompt,
                completion=completion.transcript,
                turns=json.dumps([{"role": t.role, "content": t.content} for t in completion.turns])
                if completion.turns
                else None,
                data_source=group.record.source,
                arguments=arguments,
                reward=score_of(verdict),
                reward_error=verdict.error or None,
                reward_parts=sorted(verdict.extras.items()),
                reward_version=group.reward_version,
                environment_reward=score_of(completion.environment) if completion.environment else None,
                environment_error=completion.failure or None,
                seed=completion.seed,
                replica=",".join(completion.replicas),
                weights=[f"{version.step}:{version.hash}" for version in completion.weights],
            )
            for completion, verdict, advantage in zip(group.completions, group.verdicts, group_advantages, strict=True)
        ]

    async def evaluate(self, step: int) -> Metrics:
        held_out = self._context.inputs.held_out
        options = self._settings.eval
        seed = self._settings.seed
        assert held_out
        records = self.usable(
            await asyncio.to_thread(held_out.take, range(len(held_out))), held_out.name, held_out.stats
        )
        request = GroupRequest(step + 1, sampling_params(options), min_version=step)
        each = range(options.samples)
        pending = (self._maker.make(request, r, [derive_seed(seed, "eval", r.row, i) for i in each]) for r in records)
        groups = [outcome.group for outcome in await collect(pending, out_of=len(records) - 1) if outcome.group]
        version = await self._scoring.settle(groups, out_of=len(groups) * options.samples)
        if missing := describe_missing(groups):
            log.warning("%s", missing)

        def metrics_of(chosen: list[Group]) -> Metrics:
            return {
                "rows": len(chosen),
                **summarize(chosen),
                **sizes(chosen),
                **accuracy([g.rewards for g in chosen], options.pass_score),
            }

        sources = dict.fromkeys(group.record.source for group in groups)
        by_source = {source: metrics_of([g for g in groups if g.record.source == source]) for source in sources}
        return {**metrics_of(groups), "by_source": by_source, "reward_version": version}


def describe_step(settings: JobSettings, prompts: int) -> str:
    """Describes a step's size, such as "256 prompts x 5 = 1280 samples, 2 updates a step"."""
    group = settings.rollout.group_size
    updates = describe_updates(settings.train, prompts)
    return f"{count(prompts, 'prompt')} x {group} = {count(prompts * group, 'sample')}, {updates}"
