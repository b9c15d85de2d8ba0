"""Sends test cases to a reward service, several groups at a time, and reports the scores in order."""

import asyncio
import itertools
import json
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from oarlock.data.dataset import CHECKED_ROWS
from oarlock.data.tokens import Tokens
from oarlock.hub.models import resolve_model
from oarlock.jobs.scorers import load_request, pinned, read_scorer
from oarlock.tools.reward_test.cases import Case, grouped
from oarlock.tools.reward_test.service import reward_service
from oarlock_common.config.data_settings import DataSettings
from oarlock_common.config.reward_settings import RewardSettings
from oarlock_common.config.rollout_settings import RolloutSettings
from oarlock_common.errors import InputError
from oarlock_common.serving import rpc
from oarlock_common.tasks import in_background
from oarlock_protos.v1.reward_pb2 import AddScorerRequest, ScoreRequest, Verdict

_JOB = "reward test"
_CALL_S = 3600


@dataclass(frozen=True)
class Setting:
    """The context for scoring that a job would otherwise supply."""

    model: str | None = None  # For its tokenizer.
    tokenizer_is_optional: bool = False  # The cases have their tokens, so only some scorers need it.
    hub: str = "huggingface"
    max_new_tokens: int = RolloutSettings().max_new_tokens
    last_step: int = 1


async def score_cases(
    reward: RewardSettings,
    cases: Iterator[Case],
    setting: Setting,
    on_loaded: Callable[[str, str], None],
    on_group: Callable[[list[Case], list[Verdict]], None],
) -> None:
    """Loads the reward and scores the cases, calling `on_group` with each group's scores (`Verdict`s) in order.

    `on_loaded` is given the reward's version and description.
    """
    scorer = pinned(read_scorer(reward), setting.hub)
    first = list(itertools.islice(cases, CHECKED_ROWS))
    if not first:
        raise InputError("There is nothing to score: no rows, or no samples have been kept.")
    names = {name for text in {case.sample.arguments_json for case in first} for name in json.loads(text)}
    load = load_request(_JOB, reward, names, (), None)
    load.has_episodes = any(case.sample.turns for case in first)
    async with reward_service() as stub:
        await rpc.call(stub.Load(load), "", _CALL_S)
        traits = await rpc.call(stub.Add(AddScorerRequest(job_id=_JOB, scorer=scorer)), "", _CALL_S)
        on_loaded(scorer.version, traits.description)
        tokens = None
        if setting.model and (traits.needs_query or not setting.tokenizer_is_optional):
            tokens = Tokens(resolve_model(setting.model, setting.hub, weights=False), DataSettings(train="none"))

        async def score(group: list[Case]) -> list[Verdict]:
            request = ScoreRequest(
                job_id=_JOB,
                samples=[case.with_texts(tokens) for case in group],
                step=max(0, group[0].step - 1),
                last_step=setting.last_step,
                max_new_tokens=setting.max_new_tokens,
            )
            return list((await rpc.call(stub.Score(request), "The reward service", _CALL_S)).verdicts)

        under_way: deque[tuple[list[Case], asyncio.Task[list[Verdict]]]] = deque()
        try:
            for group in grouped(itertools.chain(first, cases)):
                under_way.append((group, in_background(score(group))))
                if len(under_way) >= 8 * traits.concurrency:
                    on_group(under_way[0][0], await under_way.popleft()[1])
            while under_way:
                on_group(under_way[0][0], await under_way.popleft()[1])
        finally:
            for _, task in under_way:
                task.cancel()
