"""Shadow scoring: a candidate reward also scores each step's completions, for comparison. It never blocks the job."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from oarlock.orchestrator.rl.groups import Group, score_of
from oarlock.orchestrator.rl.scoring import Scoring
from oarlock.orchestrator.sources.base import Context
from oarlock.orchestrator.workers.rewards import Reward
from oarlock.records.agreement import Agreement, Pair
from oarlock_common.tasks import all_of, first_of

log = logging.getLogger(__name__)

_STEPS_WAITING = 2  # A candidate that falls further behind misses steps.


@dataclass(frozen=True)
class _Work:
    step: int
    candidate: Reward
    against: str
    groups: list[tuple[Group, list[float | None]]]  # With the rewards that were trained on.


class Shadow:
    def __init__(self, context: Context, scoring: Scoring) -> None:
        self._history = context.ledger.rewards
        self._metrics = context.metrics
        self._scoring = scoring
        self._waiting: deque[_Work] = deque(maxlen=_STEPS_WAITING)
        self._has_work = asyncio.Event()
        self._given_up: Reward | None = None

    def offer(self, step: int, candidate: Reward | None, against: str, groups: Sequence[Group]) -> None:
        if candidate and candidate is not self._given_up:
            self._waiting.append(_Work(step, candidate, against, [(group, group.rewards) for group in groups]))
            self._has_work.set()
        elif not candidate:
            self._metrics.record_shadow({})

    async def run(self) -> NoReturn:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            while self._waiting:
                work = self._waiting.popleft()
                await first_of(self._give_up_if_refused(work.candidate), self._compare(work))

    async def _give_up_if_refused(self, candidate: Reward) -> None:
        await candidate.refused.wait()
        if candidate is not self._given_up:
            log.warning("The shadow %s scores nothing more. %s", candidate.version, candidate.refusal)
        self._given_up = candidate

    async def _compare(self, work: _Work) -> None:
        agreement = Agreement()
        given = await all_of(self._scoring.verdicts(work.candidate, group) for group, _ in work.groups)
        for (group, rewards), verdicts in zip(work.groups, given, strict=True):
            if verdicts is None:
                return
            pairs = [
                Pair(work.step, group.record.row, group.prompt, completion.transcript, reward, score_of(new), new.error)
                for completion, reward, new in zip(group.completions, rewards, verdicts, strict=True)
            ]
            agreement.add_group(pairs)
        self._history.record_shadow(work.step, work.candidate.version, work.against, agreement)
        self._metrics.record_shadow(agreement.report())
