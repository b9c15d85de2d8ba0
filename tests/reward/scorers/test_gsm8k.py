import json

import pytest

from oarlock_reward.scorers.gsm8k import gsm8k, gsm8k_strict
from tests.support.processes import SHARED

LABELS = ["1200", "1,200", 1200, 1200.0, "He pays 400 * 3 = <<400*3=1200>>1200 in 2 years.\n#### 1,200"]


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(
    "reply, score",
    [
        ("#### 1,200", 1),
        ("#### $1200.", 1),
        ("#### 1200.00", 1),
        (r"So \boxed{1{,}200} in 3 years", 1),
        (r"$\boxed{\$1,\!200 \text{ dollars}}$", 1),
        ("#### 1200" + " It took 3 steps." * 30, 1),
        ("####1200", 1),
        ("####\n**1200**", 1),
        ("#### 7 was wrong\n#### 1200", 1),
        ("#### Final answer: 1200", 1),
        ("#### Step 1: multiply\n400 * 3 = 1200", 1),
        ("#### 2. Multiply\n400 * 3 = 1200", 1),
        ("#### 1. **Find the total**\nIt is 1200", 1),
        ("#### **1.** Find the cost of $2.50 items.\nIt is 1200", 1),
        ("#### 1: Find the total\nIt is 1200", 1),
        ("#### Answer\n400 * 3 = 1200", 1),
        ("1204-4 is 1200.", 1),
        ("It is between 1100-1200", 1),
        ("#### 1200. That is the total.\nI checked it against 3 cases.", 1),
        ("#### Day 1\n400\n#### Day 2\n800\n#### Final answer\n\\boxed{1200}", 1),
        ("#### Cost of 3 apples\nThey cost 1200", 1),
        ("#### 600 + 600 = 1200", 1),
        (r"\boxed{1200 \text{ cm}^2}", 1),
        ("#### \N{EN DASH}1200", 0),
        ("#### 12000", 0),
        ("#### -1200", 0),
        ("#### -$1200", 0),
        ("#### \N{MINUS SIGN}1200", 0),
        ("#### 1200.5", 0),
        ("#### 1200/7", 0),
        ("#### 1,2000", 0),
        ("1200 is too many\n#### 12", 0),
        (r"1200, so \boxed{none}", 0),
        ("", 0),
        ("9" * 10_000, 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_answers_are_compared_by_value(reply, label, score):
    assert gsm8k(reply, label) == score


@pytest.mark.parametrize(
    "reply, label",
    [
        ("#### 5. That is all.\nIt took 3 steps.", "5"),
        ("#### -5", "-5"),
        (r"\boxed{\frac{3}{4}}", "0.75"),
        ("It is .5", "1/2"),
        (r"\boxed{2\frac{1}{2}}", "2.5"),
    ],
)
def test_signs_and_fractions(reply, label):
    assert gsm8k(reply, label) == 1


def test_a_label_without_a_number_is_an_error_not_a_zero():
    with pytest.raises(ValueError, match="no number"):
        gsm8k("#### 3", "Paris")


@pytest.mark.parametrize(
    "score, replies",
    [
        (1, ["#### 72", "#### 72 apples", "#### 1 then #### 72", "#### 72, done", "#### 7,2", "#### 72" + "x" * 293]),
        (0, ["72", r"\boxed{72}", "#### $72", "####72", "####  72", "#### 72.", "#### 072", "#### 72" + "x" * 294, ""]),
    ],
)
def test_strict_mode_is_verls(score, replies):
    assert {gsm8k_strict(reply, label) for reply in replies for label in ("72", 72, "So.\n#### 72")} == {score}


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "data/gsm8k").is_dir(), reason="needs the GSM8K files")
@pytest.mark.parametrize("scorer", [gsm8k, gsm8k_strict])
def test_every_gsm8k_solution_is_right_until_its_final_number_is_altered(scorer):
    lines = [line for s in ("train", "test") for line in (SHARED / f"data/gsm8k/{s}.jsonl").read_text().split("\n")]
    solutions = [json.loads(line)["answer"] for line in lines if line]
    assert len(solutions) == 8792
    for solution in solutions:
        working, _, final = solution.rpartition("#### ")
        number = int(final.replace(",", ""))
        assert scorer(solution, solution) == scorer(solution, str(number)) == 1
        for altered in {number + 1, number - 1, number * 10, -number} - {number}:
            assert scorer(f"{working}#### {altered}", solution) == scorer(f"{working}#### {altered:,}", number) == 0
