"""Hot-swaps, rolls back or shadows a running job's reward. A change is in the ledger before any step uses it."""

import asyncio
import logging
from collections.abc import Sequence

from oarlock.jobs.scorers import pinned
from oarlock.orchestrator.rl.correctness import named_metrics, require_metrics
from oarlock.orchestrator.rl.groups import Completion, Group, GroupRequest
from oarlock.orchestrator.rl.scoring import Scoring
from oarlock.orchestrator.sources.base import Context
from oarlock.orchestrator.workers.rewards import Reward, RewardPool
from oarlock_common.config.sampling import UNSCALED
from oarlock_common.errors import InputError
from oarlock_common.fault_points import fault_point
from oarlock_common.tasks import all_of, first_of
from oarlock_protos.v1.orchestrator_pb2 import ChangeRewardReply
from oarlock_protos.v1.reward_pb2 import Scorer, Verdict

log = logging.getLogger(__name__)

_PROBED_SOURCES = 16


class Swaps:
    def __init__(self, context: Context, pool: RewardPool, scoring: Scoring) -> None:
        self._context = context
        self._pool = pool
        self._scoring = scoring
        self._history = context.ledger.rewards
        self._one_at_a_time = asyncio.Lock()
        self._ended = asyncio.Event()
        self._recent: dict[str, Group] = {}  # A fully scored group of each data source, to try a new reward on.
        self._sealed = context.ledger.last_logged()
        self.shadow: Reward | None = None
        if (version := self._history.shadow()) not in ("", pool.active.version):
            self.shadow = Reward(self._history.scorer(version))
        pool.want(pool.active, [self.shadow])

    def seal(self, step: int, groups: Sequence[Group]) -> None:
        """Marks a step's scores as final, so that a change of reward from now on applies only to later steps."""
        self._sealed = step
        self._recent |= {group.record.source: group for group in groups if None not in group.rewards}
        self._recent = dict(list(self._recent.items())[-_PROBED_SOURCES:])

    async def check_metrics(self) -> None:
        """Tries the job's reward on made-up completions, and raises if it cannot give a metric that the job names."""
        if named_metrics(self._context.settings):
            reward = self._pool.active
            groups = await asyncio.to_thread(self._made_up_groups)
            given = await all_of(self._scoring.verdicts(reward, group) for group in groups)
            scorer = Scorer(parts=reward.scorer.parts, environment=self._context.inputs.environment)
            require_metrics(self._context.settings, scorer, (v for each in given for v in each or ()), is_trial=True)

    def end(self) -> None:
        self._ended.set()

    async def change(self, action: str, scorer: Scorer) -> ChangeRewardReply:
        async with self._one_at_a_time:
            try:
                return await first_of(self._change(action, scorer), self._until_ended())
            except InputError as error:
                message = f"{error}\nThe job keeps the reward {self._pool.active.version}."
                log.warning("A %s was refused. %s", action, message)
                raise InputError(message) from None
            finally:
                self._pool.want(self._pool.active, [self.shadow])

    async def _until_ended(self) -> ChangeRewardReply:
        await self._ended.wait()
        raise InputError("The job stopped first.")

    async def _change(self, action: str, scorer: Scorer) -> ChangeRewardReply:
        if self._ended.is_set():
            await self._until_ended()
        if action == "rollback":
            scorer = self._history.scorer(self._history.previous())
        elif scorer.parts:
            scorer = await asyncio.to_thread(pinned, scorer, self._context.settings.hub)
        old = self.shadow if action == "shadow" else self._pool.active
        new = self._pool.reward_for(scorer) if scorer.parts else None
        if action == "shadow" and new is self._pool.active:
            raise InputError(f"{scorer.version} is what the job trains on, so there is nothing to compare.")
        if new is not old:
            if new:
                verdicts = await self._try_out(new)
                if action != "shadow":
                    require_metrics(self._context.settings, new.scorer, verdicts)
            if self._ended.is_set():
                await self._until_ended()
            self._commit(action, new)
        return ChangeRewardReply(
            version=scorer.version,
            previous=old.version if old else "",
            from_step=self._sealed + 1,
            description=new.traits.description if new else "",
        )

    def _commit(self, action: str, new: Reward | None) -> None:
        fault_point("swapping", action=action)
        self._history.record(action, self._sealed, new.scorer if new else Scorer())
        fault_point("swapped", action=action)
        what = "shadow" if action == "shadow" else "reward"
        version = new.version if new else "none"
        log.info("From step %d on, the %s is %s.", self._sealed + 1, what, version)
        active = new if new and action != "shadow" else self._pool.active
        shadow = new if action == "shadow" else self.shadow
        self.shadow = shadow if shadow and shadow.version != active.version else None
        self._pool.want(active, [self.shadow])

    async def _try_out(self, reward: Reward) -> list[Verdict]:
        """Tests a new reward on the job's latest completions. Raises unless it loads and scores enough of them."""
        self._pool.want(self._pool.active, [reward, self.shadow])
        await first_of(reward.loaded.wait(), reward.refused.wait())
        groups = list(self._recent.values()) or await asyncio.to_thread(self._made_up_groups)
        verdicts = [] if reward.refusal else await all_of(self._scoring.verdicts(reward, group) for group in groups)
        if reward.refusal:
            raise reward.refusal
        judged = [
            verdict
            for group, given in zip(groups, verdicts, strict=True)
            for completion, verdict in zip(group.completions, given or (), strict=True)
            if not completion.failure
        ]
        errors = [v.error for v in judged if not v.HasField("score")]
        limits = self._context.settings.reward
        assert limits
        if len(errors) == len(judged) or len(errors) > limits.max_failure_share * len(judged):
            raise InputError(
                f"{reward.version} gave no score for {len(errors)} of {len(judged)} completions: {errors[0]}"
            )
        return judged

    def _made_up_groups(self) -> list[Group]:
        """Returns stand-in groups for use before the first batch: the first rows, with `answer` as the completion."""
        train = self._context.inputs.train
        tokens = self._context.inputs.tokens
        groups = []
        for record in train.take(range(min(4, len(train)))):
            if not record.dropped:
                text = str(record.encoded.arguments.get("answer", "Yes."))
                ids = tokens.encode(text, rendered=True).ids
                prompt = record.encoded.sequences[0]
                completion = Completion(0, prompt, ids, utf8=text.encode(), environment=Verdict(score=0))
                groups.append(Group(record, GroupRequest(self._sealed + 1, UNSCALED, 0), [completion]))
        return groups
