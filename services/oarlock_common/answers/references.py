"""Reads a row's reference answer. One that is empty or could mean two things raises ValueError, and is not guessed."""

import ast
import contextlib
import re
import warnings
from fractions import Fraction
from typing import Any

from oarlock_common.answers.extraction import FinalAnswer, final_answer, has_words
from oarlock_common.answers.numbers import cell_number, number_of, numbers_in

# What exports write for a missing value, and a spreadsheet's errors.
_MISSING = re.compile(r"|nan|null|n/a|#n/a|#(ref|value|div/0|num|name)[!?]", re.IGNORECASE)
_LIST_OF_TEXTS = re.compile(r"""\[\s*["'].{0,2000}["']\s*\]""", re.DOTALL)
_WORDS_OF_A_SOLUTION = 8
# In LaTeX these are a list and a positive number, and in a spreadsheet a decimal and a negative number.
_ALSO_A_CELL = re.compile(r"-?\d+,\d+|\([\d.]+\)")


def alternatives(answer: Any) -> list[str]:
    """Returns a reference's texts: the items of a list, which may be stored as text, or else the reference itself."""
    if isinstance(answer, str) and _LIST_OF_TEXTS.fullmatch(answer.strip()):
        with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            answer = ast.literal_eval(answer.strip())
    items = answer if isinstance(answer, list) else [answer]
    if any(isinstance(item, dict | list) for item in items):
        raise ValueError(f"the row's answer is not a text, a number or a list of those: {answer!r:.80}")
    texts = ["" if item is None else str(item).strip() for item in items]
    if not texts or any(map(_MISSING.fullmatch, texts)):
        raise ValueError(f"the row's answer is empty: {answer!r:.80}")
    return texts


def final_part(text: str) -> FinalAnswer:
    """Returns the final answer of a reference, which may be a worked solution."""
    _, hashes, rest = text.rpartition("####")
    found = final_answer(text)
    return FinalAnswer(rest.strip(), True) if hashes and not found.is_marked else found


def reference_number(text: str) -> Fraction:
    """Returns the one number that a reference gives."""
    found = final_part(text)
    if (number := cell_number(found.text)) is not None:
        return number
    numbers = numbers_in(found.text.rpartition("=")[2] if found.is_marked else found.text)
    if not numbers or (number := number_of(found if has_words(found.text) else found._replace(is_marked=True))) is None:
        raise ValueError(f"the row's answer has no number in it, or is a formula for the reward `math`: {text!r:.80}")
    if len(numbers) > 1 and (found.is_boxed or len(found.text.split()) < _WORDS_OF_A_SOLUTION):
        raise ValueError(f"the row's answer has several numbers, and does not mark one as final: {text!r:.80}")
    return number


def other_reading(text: str) -> Fraction | None:
    """Returns the number that a spreadsheet means by a reference, if LaTeX means something else by it."""
    is_thousands = re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text)
    return cell_number(text) if _ALSO_A_CELL.fullmatch(text) and not is_thousands else None
