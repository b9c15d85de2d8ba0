"""Workers, their limits, and rewards of several parts."""

import pytest

from oarlock_common.errors import InputError
from oarlock_protos.v1.reward_pb2_grpc import RewardStub
from tests.support.processes import ROOT
from tests.support.rewards import Rewards
from tests.support.services import start_service

EVAL = "import asyncio, os, re, sys, time\nkept = []\ndef f(completion): return eval(completion)"
SPIN = "re.match('(a*)*b', 'a' * 99)"


@pytest.mark.slow
def test_stuck_dead_and_swollen_workers_cost_one_score_each(rewards):
    rewards.function(EVAL, workers=2, timeout_s=1.5, memory_bytes=100_000_000)
    assert rewards.scores(*"1" * 50) == [1] * 50  # So that calls now go several at a time.
    swell = "[kept.append(b'x' * 10**7) or time.sleep(0.01) for _ in range(99)]"
    found = rewards.scores("1", "time.sleep(1e6)", "2", SPIN, "os._exit(7)", "3", "sys.exit(1)", swell, "4")
    timeout, died = "f failed: timed out after 1.5 s", "f failed: its worker exited with status 7"
    grew = "f failed: its worker grew by over 0.1 GB (reward.memory_gb)"
    assert found == [1, timeout, 2, timeout, died, 3, "f raised SystemExit: 1 (line 3)", grew, 4]


def test_a_restarted_worker_has_the_code_that_was_uploaded(rewards):
    (rewards.folder / "tools").mkdir()
    files = {"helper.py": "from tools.deep import ONE", "tools/deep.py": "from .deeper import ONE"}
    for name, source in {**files, "tools/deeper.py": "ONE = 1"}.items():
        rewards.file(source, name)
    rewards.function("import os, helper\ndef f(completion): return helper.ONE if completion else os._exit(1)")
    rewards.file("ONE = -1", "tools/deeper.py")
    rewards.file("def f(): return -2")
    assert rewards.scores("x", "", "x")[::2] == [1, 1]


def test_uploaded_helpers_are_used_even_if_their_folder_is_on_the_path(processes, tmp_path):
    path = {"PYTHONPATH": f"{ROOT}:{tmp_path}"}
    rewards = Rewards(RewardStub(start_service(processes, "reward", tmp_path, env=path)), tmp_path)
    rewards.file("ONE = 1", "helper.py")
    rewards.function("import os, helper\ndef f(completion): return helper.ONE if completion else os._exit(1)")
    rewards.file("ONE = -100", "helper.py")
    assert rewards.scores("", "x")[1] == 1


@pytest.mark.slow
def test_async_calls_overlap_on_one_loop_and_a_blocked_loop_costs_only_its_own_score(rewards):
    source = (
        "import asyncio, time\nall_here = asyncio.Barrier(4)\n"
        "async def f(completion):\n"
        "    if completion == 'meet': await all_here.wait()\n"
        "    await asyncio.sleep(1e6 if completion == 'wait' else 0.01)\n"
        "    time.sleep(1e6 * (completion == 'block'))\n"
        "    return 1"
    )
    rewards.function(source, timeout_s=1)
    assert rewards.scores(*["meet"] * 4) + rewards.scores(*["meet"] * 4) == [1] * 8
    timeout = "f failed: timed out after 1 s"
    assert rewards.scores("a", "wait", "b") == rewards.scores("a", "block", "b") == [1, timeout, 1]


def test_plain_functions_may_use_signals_and_event_loops_of_their_own(rewards):
    rewards.function(
        "import asyncio, signal, time\n"
        "class Late(BaseException): pass\n"
        "def ring(*_): raise Late('too slow')\n"
        "def f(completion):\n"
        "    signal.signal(signal.SIGALRM, ring)\n"
        "    signal.setitimer(signal.ITIMER_REAL, 0.01 * (completion == 'slow'))\n"
        "    time.sleep(60 * (completion == 'slow'))\n"
        "    return asyncio.run(asyncio.sleep(0, 1))"
    )
    assert rewards.scores("quick", "slow", "quick") == [1, "f raised Late: too slow (line 3)", 1]


def test_parts_are_weighted_routed_and_reported(rewards):
    file = rewards.file(
        "def style(completion): return {'score': len(completion), 'words': 1} if completion != '?' else None\n"
        "def code(completions, **kwargs): return [None if text == '7' else 10 for text in completions]"
    )
    parts = [
        {"use": "gsm8k", "weight": 2, "data_sources": ["sums", "openai/*"]},
        {"use": f"{file}:style", "weight": -0.5, "name": "brevity", "data_sources": ["sums", "prose.jsonl"]},
        {"use": f"{file}:code", "data_sources": ["sums", "code"]},
    ]
    rewards.load(parts)
    right, wrong, unjudged = rewards.verdicts("7", "88", "?")
    assert (right.score, dict(right.extras)) == (2 - 0.5, {"gsm8k": 1, "brevity": 1, "brevity/words": 1})
    assert (wrong.score, wrong.extras["code"]) == (0 - 1 + 10, 10)
    assert not unjudged.HasField("score") and unjudged.error == "brevity returned None"
    assert rewards.scores("7", "8", data_source="openai/gsm8k") == [2, 0]
    assert rewards.scores("7", data_source="/data/prose.jsonl") == [-0.5]
    assert rewards.scores("7", "8", data_source="code") == ["code returned None", 10]
    assert rewards.scores("7", data_source="other") == ["no part of the reward scores the data source 'other'"]
    with pytest.raises(InputError, match="No part of the reward scores the data source 'other'"):
        rewards.load(parts, data_sources=["sums", "other"])


@pytest.mark.parametrize(
    "source, problem",
    [
        ("def f(:", "could not be imported: SyntaxError"),
        ("\nimport no_such_module", r"no_such_module.*line 2"),
        ("import os; os._exit(1)", "exited with status 1"),
        ("def g(): pass", "has no function 'f'. It has: g"),
        ("def f(completion, difficulty): pass", "f: It needs `difficulty`, but the data offers only completion, "),
        ("def f(completions, solution): pass", "needs `solution`, but the data offers only prompts"),
    ],
)
def test_a_broken_function_is_refused_when_loaded(rewards, source, problem):
    with pytest.raises(InputError, match=problem):
        rewards.function(source)


@pytest.mark.parametrize(
    "reward, options, problem",
    [
        ("regex", [], "regex: It needs the option `pattern`"),
        ("regex", ["pattern=[0-"], "not a regular expression"),
        ("gsm8k", ["strikt=true"], "no option `strikt`. Its options: strict"),
        ("environment", [], "needs a job with `environment.use`"),
    ],
)
def test_a_wrong_option_is_refused_by_name(rewards, reward, options, problem):
    with pytest.raises(InputError, match=problem):
        rewards.load(reward, *options)
