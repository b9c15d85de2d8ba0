"""Functions written for Oarlock and for the peers get what they expect, and are read as they were meant."""

import json

import pytest

from oarlock_common.errors import InputError
from oarlock_reward import contracts
from oarlock_reward.user_code import Signature

CHAT = [{"role": "user", "content": "p"}]
VERL_ROW = {"prompt": CHAT, "answer": "a whole solution", "reward_model": {"ground_truth": "7"}, "extra_info": {"n": 1}}


@pytest.mark.parametrize(
    "head, contract",
    [
        ("f(prompt, completion, answer, **columns)", "oarlock"),
        ("reward_func(prompt, answer)", "oarlock"),
        ("compute_score(completion, extra_info)", "oarlock"),
        ("f(completion, completions)", "oarlock"),
        ("f(**kwargs)", "oarlock"),
        ("compute_score(data_source, solution_str, ground_truth, extra_info=None)", "verl"),
        ("my_reward(solution_str, ground_truth, method='strict')", "verl"),
        ("compute_score(**kwargs)", "verl"),
        ("compute_score(data_sources, solution_strs, ground_truths, extra_infos)", "verl-batch"),
        ("reward_func(completions, **kwargs)", "trl"),
        ("reward_func(prompts, completions, ground_truth, **kwargs)", "trl"),
        ("reward_func(completion_ids, **kwargs)", "trl"),
        ("reward_func(queries, prompts, labels, **kwargs)", "openrlhf"),
        ("reward_func(texts, prompts)", "openrlhf"),
        ("reward_func(*args)", "openrlhf"),
        ("other(queries, prompts, labels)", "openrlhf"),
    ],
)
def test_the_contract_is_told_from_the_signature(head, contract):
    name, names = head.partition("(")[0], {}
    exec(f"def {head}: pass", names)
    assert contracts.detect(Signature(names[name]), name, ["prompt", "answer"]) is contracts.CONTRACTS[contract]


@pytest.mark.parametrize(
    "source",
    [
        "def f(level, answer, unused=5): return (level, answer, unused) == (3, '007', 5)",
        "def f(prompt, completion, answer, **columns): return (prompt, columns) == ('p', {'level': 3})",
        "def f(completion, completion_ids, data_source): return (completion_ids, data_source) == ([120], 'sums')",
        "class F:\n    async def __call__(self, completion): return 1\nf = F()",
        "async def g(): return 1\ndef f(completion): return g()",
        "\ufeffdef f():\r\n    print('noise')\r\n    return 1\r\n",
    ],
)
def test_a_function_gets_the_arguments_it_names(rewards, source):
    rewards.function(source)
    assert rewards.scores("x", "x") == [1, 1]


def test_return_values_are_read_or_refused_but_never_made_zero(rewards):
    rewards.function("import numpy\ndef f(completion): return eval(completion)")
    assert rewards.scores("0", "numpy.float32(0.5)", "numpy.True_", "numpy.array([3])") == [0, 0.5, 1, 3]
    [verdict] = rewards.verdicts("{'score': 2, 'acc': 1, 'note': 'x'}")
    assert (verdict.score, dict(verdict.extras)) == (2, {"acc": 1})
    refused = ["None", "float('nan')", "'1'", "[1]", "(1, 'why')", "{'reward': 1}", "{'score': None}", "10**9999"]
    found = rewards.scores(*refused, "numpy.ones(2)", "'\\ud800'", "1/0")
    assert all(isinstance(each, str) and each.startswith("f r") for each in found)
    assert found[-1] == "f raised ZeroDivisionError: division by zero (line 2)"


def echo(rewards, head, returned, *options, **job):
    """What the function was given for the answers "a" and "b", in its last call."""
    log = rewards.folder / "given.json"
    source = (
        f"import json\n{head}:\n    json.dump(locals(), open({str(log)!r}, 'w'), default=repr)\n    return {returned}"
    )
    rewards.function(source, *options, name="", **job)
    return rewards.verdicts("a", "b"), json.loads(log.read_text())


def test_verl(rewards):
    head = "async def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0)"
    verdicts, given = echo(rewards, head, "{'score': bonus, 'acc': True, 'pred': '7'}", "bonus=0.5", row=VERL_ROW)
    assert [(v.score, dict(v.extras)) for v in verdicts] == [(0.5, {"acc": 1})] * 2
    extra = {"n": 1, "num_turns": 2, "rollout_reward_scores": {}}
    assert list(given.values()) == ["sums", "b", "7", extra, 0.5]

    head = "def compute_score(data_sources, solution_strs, ground_truths, extra_infos)"
    verdicts, given = echo(rewards, head, "[1, {'score': 2}]")
    assert [v.score for v in verdicts] == [1, 2] and given["ground_truths"] == ["007"] * 2
    with pytest.raises(InputError, match="no argument for the option `bonus`"):
        echo(rewards, head, "0", "bonus=1")


def test_trl(rewards):
    head = "def f(prompts, completions, level, trainer_state, **kwargs)"
    verdicts, given = echo(rewards, head, "kwargs['log_metric']('m', 5) or [trainer_state.global_step, None]")
    assert (verdicts[0].score, dict(verdicts[0].extras), verdicts[1].abstained) == (4, {"m": 5}, True)
    assert (given["prompts"], given["completions"], given["level"]) == (["p", "p"], ["a", "b"], [3, 3])
    assert (given["kwargs"]["completion_ids"], given["kwargs"]["answer"]) == ([[97], [98]], ["007"] * 2)

    _, given = echo(rewards, "def f(prompts, completions)", "[0, 0]", row={"prompt": CHAT})
    assert given == {"prompts": [CHAT] * 2, "completions": [[{"role": "assistant", "content": c}] for c in "ab"]}


def test_a_list_of_scores_is_never_padded_or_cut(rewards):
    rewards.function("import numpy\ndef f(completions): return eval(completions[0])")
    assert rewards.scores("numpy.array([[1], [2]])", "") == rewards.scores("(True, 2.0)", "") == [1, 2]
    assert rewards.scores("[1, float('nan')]", "") == [1, "f returned nan, not a finite number"]
    assert rewards.scores("[1]", "") == ["f returned 1 score(s) for 2 completion(s)"] * 2
    assert rewards.scores("[1, 2, 3]", "") == ["f returned 3 score(s) for 2 completion(s)"] * 2
    for wrong in ("1.0", "'12'", "{0: 1, 1: 2}"):
        assert all("not a list with a score for each completion" in each for each in rewards.scores(wrong, ""))


def test_openrlhf(rewards):
    returned = "{'rewards': [0.5], 'scores': [1], 'extra_logs': {'length': [len(queries[0])], 'mean': 2}}"
    verdicts, given = echo(rewards, "def reward_func(queries, prompts, labels, **kwargs)", returned)
    assert given == {"queries": ["<s>pb</s>"], "prompts": ["<s>p"], "labels": ["007"], "kwargs": {}}
    assert [(v.score, dict(v.extras)) for v in verdicts] == [(0.5, {"scores": 1, "length": 9, "mean": 2})] * 2
    assert echo(rewards, "def reward_func(texts, starts)", "[3]")[0][0].score == 3
    assert "not a dict with 'rewards'" in echo(rewards, "def reward_func(queries)", "{'score': 1}")[0][0].error


@pytest.mark.slow
def test_torch_tensors(rewards):
    rewards.function("import torch\ndef reward_func(queries, prompts, labels): return eval(queries[0][4:-4])", name="")
    good = ["torch.tensor([2.])", "{'rewards': torch.tensor(2)}", "{'rewards': torch.ones(1, 1).bfloat16() * 2}"]
    assert rewards.scores(*good, "torch.ones(2)") == [2, 2, 2, "reward returned 2 score(s) for 1 completion(s)"]
