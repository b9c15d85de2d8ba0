"""Finding a final answer, and reading a reference, for `math` and `gsm8k` alike."""

import json
import re

import pytest

from oarlock_protos.v1.reward_pb2 import ScoreRequest, ScoreSample
from oarlock_reward.samples import Sample
from oarlock_reward.scorers.gsm8k import gsm8k
from oarlock_reward.scorers.maths import equivalent
from oarlock_reward.scorers.peers import TrlAccuracy, verl_dapo, verl_math
from tests.support.processes import SHARED

both = pytest.mark.parametrize("scorer", [gsm8k, equivalent])
FORMS = (
    "<think>Perhaps $77$.</think><answer>{}</answer>",
    "<think>\nPerhaps \\boxed{{77}}.\n</think>\n<answer>\n${}$\n</answer>",
    "I first got \\boxed{{77}}.</think> So it is $\\boxed{{{}}}$, after 3 steps.",
    "It takes 77 steps.\nAnswer: {}",
    "It takes 77 steps.\n\n**Final Answer:** \\({}\\).\nThat took 3 tries.",
    "[THINK]Answer: 77[/THINK]The answer is {}.",
)


@both
@pytest.mark.parametrize("form", [*FORMS, "#### {}", "Answer:\n\\[\n{}\n\\]", "Answer: {} apples"])
def test_only_the_final_answer_counts(scorer, form):
    assert [scorer(form.format(12), answer) for answer in ("12", "77", "3")] == [1, 0, 0]


@both
@pytest.mark.parametrize(
    "reply",
    [
        "The final answer is:\n\n18",
        "The answer is \\[\n18\n\\]",
        "**Answer:**\n```\n18\n```",
        "The answer is **18**!",
        "The answer is $18$, as $x>9$.",
        "Answer: Let's think in 9 steps.\nSo the answer is 18.",
        "So $\\boxed{18}$.\n\nLet's check the answer: 18 / 2 = 9 eggs.",
        "The answer is the sum of both. 9 + 9 = 18",
        "#### 18\nExplanation of the answer: she sells 9 eggs.",
        "Answer:\n1. She has 9 eggs.\n2. So she makes 18 dollars.",
        "Answer: 9 cats + 9 dogs = 18 pets",
        "<reasoning>Maybe \\boxed{9}. No.</reasoning> It is 18.",
    ],
)
def test_the_word_answer_marks_only_an_answer(scorer, reply):
    assert [scorer(reply, answer) for answer in ("18", "9", "1")] == [1, 0, 0]


@both
@pytest.mark.parametrize(
    "reply",
    [
        r"<think>Maybe \boxed{12}. Let me",
        r"<think>a</think> Hm. <think>\boxed{12}",
        r"<think>\boxed{12}</think>",
        r"\boxed{12}, or rather \boxed{1",
        "12 <answer></answer>",
        "<|channel|>analysis<|message|>#### 12",
    ],
)
def test_no_answer(scorer, reply):
    assert scorer(reply, "12") == 0


@both
@pytest.mark.parametrize(
    "said, answer, score",
    [
        (r"7.1 \times 10^{-19}", r"1.6 \times 10^{-19}", 0),
        ("1.6e-19", r"16 \times 10^{-20}", 1),
        ("0.0", "2e-8", 0),
        ("0.0000001", "0.0000002", 0),
        ("4.5e33", "4.5e33", 1),
        ("4.6e33", 4.5e33, 0),
        ("1000", "1e3", 1),
        ("10000", "10\N{SUPERSCRIPT FOUR}", 1),
        ("5\N{SUPERSCRIPT TWO}", "5", 0),
        ("3 \N{MULTIPLICATION SIGN} 10\N{SUPERSCRIPT EIGHT}", "300000000", 1),
        (r"3\sqrt{2}", "2", 0),
        ("3", "1e3", 0),
        ("17", "1.70E+01", 1),
        ("0.333333", "1/3", 1),
        ("0.33", "1/3", 0),
        ("0.3", 0.1 + 0.2, 1),
        ("100000001", "100000000", 0),
        ("1000000.5", "1000000.6", 0),
        ("1 1/4", "5/4", 1),
        ("1234.5", "1.234,5", 1),
        ("1234", "1\N{NO-BREAK SPACE}234", 1),
        ("234", "1 234", 0),
        ("1234.5", "1'234.5", 1),
        ("-7", "\N{MINUS SIGN}\N{FULLWIDTH DIGIT SEVEN}", 1),
        ("10080", [r"10,\!080"], 1),
        ("7", ["7", "8"], 1),
        ("8", '["7", "8"]', 1),
        ("9", [7, 8], 0),
    ],
)
def test_numbers(scorer, said, answer, score):
    assert scorer(rf"\boxed{{{said}}}", answer) == score


@pytest.mark.parametrize("answer, value", [("2,5", 2.5), ("(7)", -7), ("0,125", 0.125), ("1,23,456", 123456)])
def test_numbers_of_a_spreadsheet(answer, value):
    assert [gsm8k(f"#### {said}", answer) for said in (value, 5, 7, 125, 456)] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    "reply, answer, score",
    [
        (r"Answer: 3\sqrt{2}", "3", 0),
        (r"Answer: 3\sqrt{2} meters.", r"\sqrt{18}", 1),
        (r"\boxed{\frac{1}{2^{60}}}", r"\frac{1}{2^{61}}", 0),
        (r"\boxed{(1, 2 \times 10^{-9})}", r"(1, 3 \times 10^{-9})", 0),
        (r"\boxed{(2, 1)}", "(1, 2)", 0),
        (r"\boxed{\left(1, 2\right)}", "(1,2)", 1),
        (r"Answer: 3\pi square units", r"3\pi", 1),
        (r"Answer: 2\sqrt{3} and 5", "5", 0),
        ("Answer: 1.6e-19 C", "1.6e-19", 1),
        (r"\boxed{x = 10^{-9}}", "10^{-8}", 0),
        (r"\boxed{1.414214}", r"\sqrt{2}", 1),
        (r"\boxed{2,5}", ["2,5"], 1),
        (r"\boxed{7, 8}", ["$7$", "$8$"], 1),
        (r"$\boxed{5}$ and $\boxed{2}$", "2, 5", 1),
        (r"\boxed{5}, \boxed{2}", "2", 0),
        (r"\boxed{50\%}", "0.5", 1),
        (r"\boxed{2e-1}", "0.2", 1),
    ],
)
def test_formulas(reply, answer, score):
    assert equivalent(reply, answer) == score


@pytest.mark.parametrize(
    "scorer, said, answer",
    [
        *((scorer, "1", empty) for scorer in (gsm8k, equivalent) for empty in ("", " ", "NaN", float("nan"), [])),
        *((gsm8k, "3", answer) for answer in ("2 or 3", "12:3", r"\sqrt{3}", "1,2,3")),
        (equivalent, "2.5", "2,5"),
        (equivalent, "7", "(7)"),
    ],
)
def test_a_reference_is_never_guessed(scorer, said, answer):
    with pytest.raises(ValueError, match="the row's answer"):
        scorer(f"Answer: {said}", answer)


def changed(answer):
    if digits := list(re.finditer(r"(?<![_\d])\d+", answer)):
        return f"{answer[: digits[0].start()]}{int(digits[0][0]) + 1}{answer[digits[0].end() :]}"
    return answer.replace("e", "a").replace("a", "o").replace("B", "C").replace("x", "2x")


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "data/math").is_dir(), reason="needs MATH-500's answers")
@pytest.mark.parametrize("form", FORMS)
def test_every_answer_of_a_public_set_is_right_until_it_is_changed(form):
    answers = [json.loads(line)["answer"] for line in (SHARED / "data/math/answers.jsonl").read_text().splitlines()]
    missed = [
        each
        for each in answers
        if not equivalent(form.format(each), each) == equivalent(form.format(each), [each]) == 1
    ]
    passed = [each for each in answers if equivalent(form.format(changed(each)), each)]
    assert len(answers) == 250 and not missed and not passed, (missed, passed)


@pytest.mark.parametrize(
    "reply, answer, score",
    [
        (r"\boxed{\dfrac12}", "0.5", 1),
        (r"\boxed{x = 3/4}", r"\frac{3}{4}", 1),
        (r"\boxed{90^\circ \text{ degrees}}", "90", 1),
        (r"$\boxed 5$", "5", 1),
        (r"<think>\boxed{\sqrt3}", r"\sqrt{3}", 1),
        (r"\boxed{0.75}", r"\frac{3}{4}", 0),
        ("Answer: 5", "5", 0),
    ],
)
def test_verls_rule_for_math_compares_text(reply, answer, score):
    assert verl_math(reply, answer) == score


def test_verls_rule_for_dapo_reads_only_an_answer_line_near_the_end():
    right = ["Answer: 1,200", "answer : $x = 1200$", "Answer: 7\nANSWER: \\boxed{1200} dollars"]
    wrong = [r"\boxed{1200}", "Answer: 1200.", "Answer: 1200.0", "Answer: 1200\n" + "x" * 300]
    assert [verl_dapo(reply, "1200") for reply in right + wrong] == [True] * 3 + [False] * 4


@pytest.mark.slow
def test_trls_rule_is_trls():
    from trl.rewards import accuracy_reward

    replies = [r"\boxed{\frac12}", "1/2", r"The answer is $0.5$", r"<think>\boxed{0.5}</think> 3", r"\boxed{3}"]
    for solution in (r"$\frac{1}{2}$", "3", "none"):
        row = json.dumps({"solution": solution, "answer": "9"})
        ours = [
            TrlAccuracy().score(Sample(ScoreSample(completion=r, arguments_json=row), ScoreRequest())) for r in replies
        ]
        assert ours == accuracy_reward([[{"content": reply}] for reply in replies], [solution] * len(replies))
