"""The GSM8K rewards, which compare final numeric answers: by value, or strictly as veRL does."""

import re
from fractions import Fraction
from typing import Any

from oarlock_common.answers.extraction import final_answer
from oarlock_common.answers.numbers import are_equal, number_of
from oarlock_common.answers.references import alternatives, reference_number
from oarlock_reward.samples import Sample
from oarlock_reward.scorers.base import BuiltIn

_STRICT = re.compile(r"#### (-?[0-9.,]+)")
_STRICT_TAIL = 300


def final_number(text: str) -> Fraction | None:
    """Returns the number that a completion gives as its final answer."""
    return number_of(final_answer(text))


def gsm8k(completion: str, answer: Any) -> float:
    """Returns 1 if the completion's final number is the answer's, or one of a list of answers, and else 0."""
    truths = [reference_number(text) for text in alternatives(answer)]
    said = final_number(completion)
    return float(said is not None and any(are_equal(said, truth) for truth in truths))


def gsm8k_strict(completion: str, answer: str | float) -> float:
    """veRL's rule: the last "#### NUMBER" in the last 300 characters, without its commas, compared as text."""
    found = [number.replace(",", "") for number in _STRICT.findall(completion[-_STRICT_TAIL:])]
    parts = (text.partition("#### ") for text in alternatives(answer))
    truths = [final.strip().replace(",", "") if marked else solution for solution, marked, final in parts]
    return float(bool(found) and found[-1] in truths)


class Gsm8k(BuiltIn):
    needs_answer = True
    strict: bool = False

    def score(self, sample: Sample) -> float:
        if self.strict:
            return gsm8k_strict(sample.completion, sample.answer)
        return gsm8k(sample.after_reasoning, sample.answer)


class StrictGsm8k(Gsm8k):
    strict: bool = True
