"""A judge's requests, and waits that take minutes. The server is on loopback, or a function on a simulated clock."""

import asyncio
import json
import selectors

import pytest

from oarlock.jobs.scorers import pinned, read_scorer
from oarlock.state.first_release import with_its_options
from oarlock_common.config.reward_settings import RewardSettings
from oarlock_common.errors import InputError
from oarlock_reward.remote.calls import Calls, RateLimited, RemoteOptions
from oarlock_reward.workers.handler import Unusable


class SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout or 0
        return super().select(0)


def simulate(attempt, calls=1, **options):
    """What each call gave, and the simulated seconds that they took. `attempt` is given the time."""
    selector = SkippingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now

    async def make_all():
        remote = Calls(RemoteOptions(**options))
        made = (remote.make(lambda: attempt(selector.now)) for _ in range(calls))
        return await asyncio.gather(*made, return_exceptions=True)

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(make_all()), selector.now


def test_a_rate_limit_of_minutes_costs_no_score_and_few_requests():
    refused = []

    async def attempt(now):
        if now < 300:
            refused.append(now)
            raise RateLimited("HTTP 429")
        return "verdict"

    results, seconds = simulate(attempt, calls=200)
    assert results == ["verdict"] * 200 and 300 <= seconds <= 330
    assert len(refused) < 20, "one refusal holds every call"


@pytest.mark.parametrize(("patience_s", "least_s", "most_s"), [(600, 600, 660), (0, 0, 8)])
def test_a_rate_limit_that_never_ends_is_given_up_on(patience_s, least_s, most_s):
    async def attempt(now):
        raise RateLimited("HTTP 429")

    results, seconds = simulate(attempt, calls=3, rate_limit_patience_s=patience_s)
    assert all(isinstance(each, Unusable) and "HTTP 429" in str(each) for each in results)
    assert least_s <= seconds <= most_s


def test_a_requests_wait_for_its_turn_is_not_on_its_clock():
    async def attempt(now):
        await asyncio.sleep(10)
        return "verdict"

    results, seconds = simulate(attempt, calls=8192, timeout_s=11, attempts=1)
    assert results == ["verdict"] * 8192 and seconds == pytest.approx(8192 / 32 * 10)


def says(text, ending="stop"):
    return {"choices": [{"message": {"content": text}, "finish_reason": ending}]}


def test_a_429_uses_up_no_try_unless_no_wait_can_mend_it(rewards, http_server):
    replies = iter([(429, b"slow down", {}), says("7"), (429, b'{"code": "insufficient_quota"}', {})])
    http_server.answer = lambda _: next(replies)
    rewards.load(f"judge:{http_server.url}", "model=m", "attempts=1")
    assert rewards.scores("a") == [0.7]
    assert "failed in 1 tries: HTTP 429" in rewards.scores("a")[0]


def test_a_judge_sends_only_the_sampling_options_that_it_is_given(rewards, http_server):
    http_server.answer = lambda _: says("", ending="length")
    for options, sent, advice in [
        ([], {}, "max_completion_tokens"),
        (["max_completion_tokens=9"], {"max_completion_tokens": 9}, "max_completion_tokens"),
        (["max_tokens=9", "temperature=0"], {"max_tokens": 9, "temperature": 0}, "max_tokens"),
    ]:
        rewards.load(f"judge:{http_server.url}", "model=m", *options)
        assert rewards.scores("a")[0].endswith(f"Raise its option {advice}")
        assert {k: v for k, v in http_server.requests[-1]["body"].items() if k not in ("model", "messages")} == sent
    with pytest.raises(InputError, match="both set"):
        rewards.load(f"judge:{http_server.url}", "max_tokens=1", "max_completion_tokens=1")


@pytest.mark.parametrize(("options", "temperature"), [({}, 0), ({"temperature": None}, None), ({"temperature": 1}, 1)])
def test_a_judge_of_the_first_release_keeps_its_temperature_and_its_version(options, temperature):
    scorer = pinned(read_scorer(RewardSettings(use="judge:http://127.0.0.1:1", options=options)))
    kept = with_its_options(scorer)
    assert kept.version == scorer.version
    assert json.loads(kept.parts[0].options_json) == {"temperature": temperature}
