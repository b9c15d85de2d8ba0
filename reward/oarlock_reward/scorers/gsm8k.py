"""Compares final numeric answers by value, however they are written."""

import re
from fractions import Fraction

# The look-behind keeps the hyphen of "10-4" from being read as a sign, and the dot of "so.5" as a point.
_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)]) - )?
    [$€£]?
    (?P<value> \d{1,3} (?: ,\d{3} )+ (?!\d) (?: \.\d+ )? | \d+ (?: \.\d+ )? | (?<![\w.]) \.\d+ )
    (?: / (?P<divisor> [1-9]\d* ) )?
    """,
    re.VERBOSE,
)
_MARKER = re.compile(r"#{4,}([^#]*)")
_BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_LATEX_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
# "#### Step 2: ..." is a Markdown heading, not an answer.
_HEADING = re.compile(r"\W*(?:(?:step|part)\s*\d|\d+[.)][ \t]+\w[^\n]*\n\s*\S)", re.IGNORECASE)
_MAX_DIGITS = 300


def final_number(text: str) -> Fraction | None:
    """The first number after the last `####`; else the one in the last `\\boxed{}`; else the last number."""
    text = _LATEX_FRACTION.sub(r"\1/\2", _LATEX_THOUSANDS.sub(",", text))
    text = text.replace("\N{MINUS SIGN}", "-").replace("\\$", "$")
    for marked in reversed(_MARKER.findall(text)):
        if not _HEADING.match(marked) and (found := _NUMBER.search(marked.strip().partition("\n")[0])):
            return _value(found)
    boxes = _BOXED.findall(text)
    numbers = list(_NUMBER.finditer(boxes[-1] if boxes else text))
    return _value(numbers[-1]) if numbers else None


def _value(found: re.Match[str]) -> Fraction | None:
    if len(found[0]) > _MAX_DIGITS:
        return None
    value = Fraction(found["value"].replace(",", "")) / int(found["divisor"] or 1)
    return -value if found["minus"] else value


def gsm8k(completion: str, answer: str | float) -> float:
    """1 if the completion's final number is the answer's, else 0. The answer may be a worked solution."""
    truth = Fraction(str(answer)) if type(answer) in (int, float) else final_number(str(answer))
    if truth is None:
        raise ValueError(f"the row's answer has no number in it: {str(answer)[:80]!r}")
    return float(final_number(completion) == truth)
