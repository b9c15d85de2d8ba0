"""The training prompts whose rollouts are in flight, in dataset order."""

import asyncio
from dataclasses import dataclass

from oarlock.data.dataset import Record
from oarlock.data.order import Cursor
from oarlock.orchestrator.rl.group_maker import GroupMaker, Outcome
from oarlock.orchestrator.rl.groups import GroupRequest
from oarlock.orchestrator.sources.base import Context
from oarlock_common.config.sampling import sampling_params
from oarlock_common.seeds import derive_seed
from oarlock_common.tasks import in_background


@dataclass(frozen=True)
class _Drawn:
    step: int  # The last step that can train on it, within the staleness limit.
    outcome: asyncio.Task[Outcome]


class Prompts:
    """The queue of prompts being sampled.

    A step takes as many rows as it needs from the front, so a cursor is all that a resume needs (guarantee G4).
    """

    def __init__(self, context: Context, maker: GroupMaker) -> None:
        self._context = context
        self._maker = maker
        self._rollout = context.settings.rollout
        self._ahead = self._rollout.max_staleness or 0
        self._drawn: dict[tuple[int, int], _Drawn] = {}  # By epoch and offset.

    def draw(self, step: int, start: Cursor, count: int | None = None) -> tuple[list[asyncio.Task[Outcome]], Cursor]:
        """Starts rollouts for a batch of rows, or `count` rows, and returns their tasks and the cursor after them.

        It stops at the end of the epoch. Rollouts in flight on weights new enough for `step` are not started again
        (guarantee G5).
        """
        indices, end = self._context.order.take(start, count)
        places = {(start.epoch, start.offset + number): index for number, index in enumerate(indices)}
        if new := [place for place in places if place not in self._drawn or self._drawn[place].step < step]:
            request = GroupRequest(step, sampling_params(self._rollout), min_version=max(0, step - 1 - self._ahead))
            records = in_background(
                asyncio.to_thread(self._context.inputs.train.take, [places[place] for place in new])
            )
            for number, place in enumerate(new):
                self._forget(place)
                self._drawn[place] = _Drawn(step, in_background(self._make(request, start.epoch, records, number)))
        return [self._drawn[place].outcome for place in places], end

    async def _make(
        self, request: GroupRequest, epoch: int, records: asyncio.Task[list[Record]], number: int
    ) -> Outcome:
        record = (await asyncio.shield(records))[number]
        seed = self._context.settings.seed
        seeds = [derive_seed(seed, "sample", epoch, record.row, i) for i in range(self._rollout.group_size)]
        return await self._maker.make(request, record, seeds)

    def forget_before(self, cursor: Cursor) -> None:
        for place in [place for place in self._drawn if place < (cursor.epoch, cursor.offset)]:
            self._forget(place)

    def _forget(self, place: tuple[int, int]) -> None:
        if drawn := self._drawn.pop(place, None):
            drawn.outcome.cancel()

    async def close(self) -> None:
        for drawn in self._drawn.values():
            drawn.outcome.cancel()
        await asyncio.gather(*(drawn.outcome for drawn in self._drawn.values()), return_exceptions=True)
