"""One version of a reward: its parts, the routing of samples to them by data source, and their weighted sum."""

import asyncio
import math
from collections.abc import Sequence

from oarlock_common.config.reward_settings import scores_source
from oarlock_common.errors import InputError, RefusedError
from oarlock_common.tasks import all_of, first_of
from oarlock_protos.v1.reward_pb2 import AddScorerReply, LoadRewardRequest, Part, Scorer, ScoreRequest, Verdict
from oarlock_reward.parts import open_part
from oarlock_reward.samples import narrowed


def applies(part: Part, data_source: str) -> bool:
    return scores_source(part.data_sources, data_source)


def weighted_sum(given: Sequence[tuple[Part, Verdict]], named: bool) -> Verdict:
    """Returns the weighted sum of one sample's scores from the reward's parts.

    A part that abstains is left out. If a part fails, the sample is unscored, since summing the rest would count that
    part as zero. With `named`, the extras hold each part's score as `name` and its extras as `name/extra`.
    """
    total = Verdict()
    terms = list[float]()
    for part, verdict in given:
        if verdict.HasField("score"):
            terms.append(part.weight * verdict.score)
            if named:
                total.extras[part.name] = verdict.score
        elif not (verdict.abstained or total.error):
            total.error = f"{part.name} {verdict.error}"
        for name, value in verdict.extras.items():
            total.extras[f"{part.name}/{name}" if named else name] = value
    if not (total.error or terms):
        total.abstained = True
        total.error = "; ".join(f"{part.name} {verdict.error}" for part, verdict in given)
    elif not total.error and math.isfinite(score := sum(terms)):
        total.score = score
    elif not total.error:
        total.error = "the weighted sum is too large for a number"
    return total


class Composite:
    def __init__(self, job: LoadRewardRequest, scorer: Scorer) -> None:
        if not scorer.parts or not scorer.version:
            raise InputError("A scorer needs a version, and at least one part.")
        if lost := [source for source in job.data_sources if not any(applies(p, source) for p in scorer.parts)]:
            raise InputError(f"No part of the reward scores the data source {lost[0]!r}. Add it to a `data_sources`.")
        self._parts = [(part, open_part(job, part)) for part in scorer.parts]
        self._stopped = asyncio.Event()

    async def start(self) -> None:
        replies = await all_of(loaded.start() for _, loaded in self._parts)
        described = zip(self._parts, replies, strict=True)
        self.traits = AddScorerReply(
            description="; ".join(f"{part.name}: {reply.description}" for (part, _), reply in described),
            concurrency=max(reply.concurrency for reply in replies),
            needs_query=any(reply.needs_query for reply in replies),
        )

    async def score(self, request: ScoreRequest) -> list[Verdict]:
        return await first_of(self._score(request), self._until_stopped())

    async def _until_stopped(self) -> list[Verdict]:
        await self._stopped.wait()
        raise RefusedError("The reward was unloaded during the call.")

    async def _score(self, request: ScoreRequest) -> list[Verdict]:
        samples = list(request.samples)
        routes = [
            [i for i, sample in enumerate(samples) if applies(part, sample.data_source)] for part, _ in self._parts
        ]
        used = [(part, loaded, route) for (part, loaded), route in zip(self._parts, routes, strict=True) if route]
        replies = await all_of(
            loaded.score(narrowed(request, [samples[i] for i in route])) for _, loaded, route in used
        )
        given: list[list[tuple[Part, Verdict]]] = [[] for _ in samples]
        for (part, _, route), verdicts in zip(used, replies, strict=True):
            for index, verdict in zip(route, verdicts, strict=True):
                given[index].append((part, verdict))
        return [
            weighted_sum(parts, named=len(self._parts) > 1)
            if parts
            else Verdict(error=f"no part of the reward scores the data source {sample.data_source!r}")
            for sample, parts in zip(samples, given, strict=True)
        ]

    async def stop(self) -> None:
        self._stopped.set()
        await all_of(loaded.stop() for _, loaded in self._parts)
