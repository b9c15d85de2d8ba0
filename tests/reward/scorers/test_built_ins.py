import pytest

from oarlock_reward.scorers.length import length_penalty
from oarlock_reward.scorers.maths import equivalent


@pytest.mark.parametrize(
    "reply, label, score",
    [
        (r"So $\boxed{\frac{1}{2}}$.", "0.5", 1),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", 1),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", 1),
        (r"\boxed{8}", r"\sqrt{8}", 0),
        (r"\boxed{\{2, 1\}}", r"It is $\boxed{\{1, 2\}}$, in 3 steps.", 1),
        ("The answer is 1,200.", "400 * 3 = <<400*3=1200>>1200\n#### 1,200", 1),
        ("It is 18", r"\$18", 1),
        ("It is 7", 7, 1),
        (r"\boxed{0.00001}", 1e-05, 1),
        (r"\boxed{5}", "The answer is: 5", 1),
        (r"\boxed{[1, 2]}", "3", 0),
        (r"\boxed{\frac{1}{}", "1/2", 0),
        ("No idea.", "3", 0),
        ("", "3", 0),
    ],
)
def test_maths(reply, label, score):
    assert equivalent(reply, label) == score


@pytest.mark.slow
def test_maths_works_in_a_worker_and_a_tower_of_powers_leaves_it_unscored(rewards):
    rewards.load("math", timeout_s=3, row={"answer": "1/2"})
    right, tower, wrong = rewards.scores(r"\boxed{0.5}", r"\boxed{9^{9^{9^{9^{9}}}}}", r"\boxed{2}")
    assert (right, wrong) == (1, 0) and tower.startswith("math ")


@pytest.mark.parametrize(
    "reward, options, scores",
    [
        ("exact", [], {" 007\n": 1, "7": 0, "007.": 0}),
        ("exact", ["pattern=<a>(.*?)</a>"], {"<a>1</a> <a>007</a>": 1, "<a>007</a><a>1</a>": 0, "007": 0}),
        ("regex", ["pattern=#### [0-9]+"], {"so #### 12.": 1, "####12": 0}),
        ("regex", ["pattern=[0-9]+", "whole=true"], {"12\n": 1, "12.": 0}),
        ("format", [], {"<think>a\nb</think>\n<answer>1</answer>": 1, "<think>a</think>so<answer>1</answer>": 0}),
        ("format", [], {"<answer>1</answer><think></think>": 0, "<think><think></think><answer></answer>": 0}),
        ("format", ["tags=think", "opened=true", "free_text=true"], {"a</think> 1": 1, "a": 0}),
        ("length", [], {"123456": 0, "1234567": -0.5, "12345678": -1}),
        ("gsm8k", ["strict=true"], {"#### 007": 1, "#### 7": 0}),
    ],
)
def test_scorers_of_text(rewards, reward, options, scores):
    # A column must not be taken for an option.
    rewards.load(reward, *options, row={"answer": "007", "pattern": "x", "tags": ["x"], "strict": False})
    assert rewards.scores(*scores) == list(scores.values())


def test_exact_takes_any_of_several_answers(rewards):
    rewards.load("exact", "ignore_case=true", row={"answer": ["São  Paulo", "SP"]})
    assert rewards.scores("SA\N{COMBINING TILDE}O paulo", "sp", "Rio") == [1, 1, 0]
    assert "the row has no answer" in rewards.scores("None", row={"answer": None})[0]


def test_the_length_penalty_is_dapos():
    assert [length_penalty(n, max_tokens=20480, buffer=4096) for n in (1, 16384, 17408, 20480)] == [0, 0, -0.25, -1]
