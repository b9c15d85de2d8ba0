"""The `math` reward: equivalence by math-verify. Its timeouts use signals, so it runs on a worker's main thread."""

import functools
import re
from fractions import Fraction
from typing import Any

from oarlock_common.answers.extraction import FinalAnswer, final_answer, has_words
from oarlock_common.answers.numbers import are_equal, cell_number, is_decimal, with_latex_powers
from oarlock_common.answers.references import alternatives, final_part, other_reading
from oarlock_common.errors import InputError
from oarlock_reward.samples import Sample
from oarlock_reward.scorers.base import BuiltIn

_DELIMITED = re.compile(r"(?<!\\)\$.*(?<!\\)\$|\\\(|(?<!\\)\\\[", re.DOTALL)
_DELIMITERS = re.compile(r"(?<!\\)(?:\$|\\[()[\]])")
_AND = re.compile(r",? (?:and|or) (?=[-$\\(\d])")
_FIRST_WORD = re.compile(
    r",? +(?!(?:arc)?(?:sin|cos|tan|cot|sec|csc)|log|sqrt|exp)(?:[^\W\d_]{3,}|a[st]\b|i[fns]\b|of\b|so\b)"
)
_HEADS_A_LIST = re.compile(r"answer\W{1,8}\n\s{0,8}1[.)] ", re.IGNORECASE)  # math-verify would take that 1.
_TEXT = re.compile(r"\\(?:text|mathrm|mbox)[a-z]*\{[^{}]*\}")
_EXPONENT = re.compile(r"(?<![\w.])(\d+(?:\.\d*)?)(?:E([-+]?\d{1,3})|e([-+]?\d{2,3}|\d))(?![\d.])")
_WHOLE_EXPONENT = re.compile(r"(-?\d+(?:\.\d*)?)[eE]([-+]?\d{1,3})(?: [A-Za-z/]{1,4})?")
_MIXED_FRACTION = re.compile(r"(-?\d+) (\d+)/(\d+)")
_DIGITS = 40
_LARGEST = 10**400
_TIMEOUT_S = 5


def _parsed(answer: FinalAnswer) -> list[Any]:
    """Returns math-verify's readings of a final answer."""
    from math_verify import parse

    text = answer.text
    if answer.is_marked and not answer.is_boxed:
        text = _without_remarks(text)
    elif not answer.is_marked:
        text = _HEADS_A_LIST.sub("", text)
    is_prose = not answer.is_marked or (not answer.is_boxed and has_words(text))
    if is_prose and (found := parse(text, raise_on_error=True)):
        return found
    if not answer.is_marked or not (text := _DELIMITERS.sub("", text).strip()):
        return []
    return parse(rf"\boxed{{{_as_latex(text)}}}", raise_on_error=True)


def _without_remarks(line: str) -> str:
    """Returns an answer's line without its Markdown, and without the units or the remark that follow the answer."""
    line = _AND.sub(", ", re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])|`", "", line)).strip().rstrip(".!")
    word = _FIRST_WORD.search(_TEXT.sub(lambda found: "_" * len(found[0]), line))
    is_a_sum = word and re.fullmatch(r"[^=]*[-+*/][^=]*=[^=]*", line[word.start() :])
    return line.rpartition("=")[2].strip() if is_a_sum else line[: word.start()] if word else line


def _as_latex(text: str) -> str:
    """Rewrites the numbers that LaTeX would misread: the e of 1e3 is not Euler's, and 1 1/4 is not 11/4."""
    text = with_latex_powers(text).replace("\N{MULTIPLICATION SIGN}", "\\times ")
    if found := _WHOLE_EXPONENT.fullmatch(text):
        return rf"{found[1]} \times 10^{{{int(found[2])}}}"
    if found := _MIXED_FRACTION.fullmatch(text):
        return found.expand(r"\1\\frac{\2}{\3}")
    is_latex = text.isascii() and not re.search(r"\d[ ']\d|\..*[.,]", text)
    if not is_latex and (number := cell_number(text)) is not None:
        return _latex_of(number)
    return _EXPONENT.sub(lambda each: rf"{each[1]} \times 10^{{{int(each[2] or each[3])}}}", text)


def _latex_of(number: Fraction) -> str:
    return str(number) if number.denominator == 1 else rf"\frac{{{number.numerator}}}{{{number.denominator}}}"


@functools.lru_cache(256)
def _truth(answer: str) -> list[Any]:
    found = final_part(answer)
    # A label is often bare LaTeX, in which the parser would see only the last plain number.
    is_bare = not found.is_marked and not (_DELIMITED.search(found.text) and has_words(found.text))
    if not (parsed := _parsed(FinalAnswer(found.text, True, True) if is_bare else found)):
        raise ValueError(f"the row's answer has no mathematics in it: {answer!r:.80}")
    return parsed


def _numbers(expression: Any) -> list[tuple[Fraction, bool]] | None:
    """Returns the real numbers that an answer consists of, in order of size, or None if it has anything else.

    Each comes with whether it has an exact decimal form.
    """
    import sympy

    if isinstance(expression, sympy.Eq) and expression.lhs.is_Symbol:
        return _numbers(expression.rhs)
    if isinstance(expression, sympy.Tuple | sympy.FiniteSet | sympy.MatrixBase | sympy.Interval):
        items = expression.args[:2] if isinstance(expression, sympy.Interval) else expression
        parts = list(map(_numbers, items))
        return sorted(each for part in parts for each in part or ()) if all(parts) else None
    is_percentage = isinstance(expression, sympy.Basic) and expression.has(sympy.UnevaluatedExpr)
    if is_percentage or not (isinstance(expression, sympy.Expr) and expression.is_number):
        return None
    exact = expression.xreplace({each: sympy.Rational(str(each)) for each in expression.atoms(sympy.Float)}).doit()
    if exact.is_Rational:
        return [(value := Fraction(exact.p, exact.q), is_decimal(value))]
    rounded = exact.evalf(_DIGITS)
    is_in_range = rounded.is_Float and rounded._prec > 1 and 1 < abs(rounded) * _LARGEST < _LARGEST**2
    return [(Fraction(str(rounded)), False)] if is_in_range else None


def _same_numbers(truth: Any, candidate: Any) -> bool | None:
    """Returns whether two answers have the same numbers, by relative size, or None if they are not just numbers."""
    if not ((ours := _numbers(truth)) and (theirs := _numbers(candidate)) and len(ours) == len(theirs)):
        return None
    return all(
        are_equal(a, b, a_is_decimal != b_is_decimal and (a if a_is_decimal else b).denominator > 1)
        for (a, a_is_decimal), (b, b_is_decimal) in zip(ours, theirs, strict=True)
    )


def _matches(truths: list[Any], candidates: list[Any]) -> bool:
    import sympy
    from math_verify import verify
    from math_verify.utils import timeout

    if not candidates:
        return False
    # math-verify rounds to six decimal places, so that all small numbers are equal.
    same = timeout(_TIMEOUT_S)(_same_numbers)(truths[0], candidates[0])
    are_scalars = all(isinstance(each[0], sympy.Expr) and not each[0].is_Matrix for each in (truths, candidates))
    if same is False or (same and are_scalars):
        return same
    for truth, candidate in ((truth, candidate) for truth in truths for candidate in candidates):
        try:
            if verify(truth, candidate, raise_on_error=True):
                return True
        except (TypeError, AttributeError, NotImplementedError):  # SymPy's way to say that a set is no number.
            continue
    return False


def equivalent(completion: str, answer: Any) -> float:
    """Returns 1 if the completion's final answer is mathematically equivalent to the row's, and else 0.

    For a list of answers, it may give one of them or all. This raises if the check times out, which math-verify would
    report as a wrong answer, or if the score depends on how the row's answer is read.
    """
    texts = alternatives(answer)
    truths = list(map(_truth, texts))
    if len(texts) > 1:
        truths.append(_truth(", ".join(_DELIMITERS.sub("", final_part(text).text) for text in texts)))
    candidates = _parsed(said := final_answer(completion))
    for text in texts:
        if (number := other_reading(text)) is not None and said.text != text:
            readings = [_latex_of(number), *([text] if text.startswith("(") else [])]
            if any(_matches(_truth(reading), candidates) for reading in readings):
                raise ValueError(f"the row's answer {text!r} may or may not mean {float(number):g}")
    return float(any(_matches(truth, candidates) for truth in truths))


class Maths(BuiltIn):
    needs_answer = True

    def prepare(self) -> None:
        try:
            equivalent(r"\boxed{\frac{x}{2}}", "0.5x")
        except ImportError:
            raise InputError("It needs math-verify. Install Oarlock with the `reward` extra.") from None

    def score(self, sample: Sample) -> float:
        return equivalent(sample.after_reasoning, sample.answer)
