"""The GSM8K rewards, which compare final numeric answers: by value, or strictly as veRL does."""

import re
from fractions import Fraction

from oarlock_reward.samples import Sample
from oarlock_reward.scorers.base import BuiltIn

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
# What may stand between a marker and its number. After anything else, it is a Markdown heading: "#### Day 2".
_LEAD_IN = re.compile(r"[\s*_`:=(\\]*(?:(?:the|final|answer|result|total|is)\b[\s*_`:=(\\]*)*", re.IGNORECASE)
_NUMBERED_HEADING = re.compile(r"[\s*]*\d{1,2}\**[.):]([* \t]+[^\W\d][^\n]*)\n\s*\S")
# A heading's title does not begin so, and a remark on the answer does: "#### 5. That is the total."
_REMARK = re.compile(r"(?:that|this|it|so|he|she|they|there|therefore|thus|i)\b", re.IGNORECASE)
_SUM = re.compile(r"[\d\s$.,+*/x()-]*=")
_BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_LATEX_FRACTION = re.compile(r"(\d{0,30}) ?\\[dt]?frac\{(\d{1,30})\}\{(\d{1,30})\}")
_LATEX_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
_UNIT_POWER = re.compile(r"(?<=[a-z}])\^\{?\d\}?")
_MAX_DIGITS = 300
_STRICT, _STRICT_TAIL = re.compile(r"#### (-?[0-9.,]+)"), 300


def final_number(text: str) -> Fraction | None:
    """The number after the last `####` or in the last `\\boxed{}`, whichever is later; else the last number."""
    text = _LATEX_FRACTION.sub(_plain_fraction, _LATEX_THOUSANDS.sub(",", text))
    text = _UNIT_POWER.sub("", text).replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-").replace("\\$", "$")
    box = max(_BOXED.finditer(text), key=re.Match.start, default=None)
    for marked in reversed(_MARKER.findall(text, box.start() if box else 0)):
        if found := _marked_number(marked):
            return _value(found)
    numbers = list(_NUMBER.finditer(box[1] if box else text))
    return _value(numbers[-1]) if numbers else None


def _plain_fraction(found: re.Match[str]) -> str:
    whole, top, bottom = (int(part or 0) for part in found.groups())
    return f"{' ' if found[0].startswith(' ') else ''}{whole * bottom + top}/{bottom}"


def _marked_number(marked: str) -> re.Match[str] | None:
    if (heading := _NUMBERED_HEADING.match(marked)) and not _REMARK.match(heading[1].lstrip("* \t")):
        return None
    lead_in = _LEAD_IN.match(marked)
    line = marked[lead_in.end() if lead_in else 0 :].partition("\n")[0]
    working = _SUM.match(line)
    return _NUMBER.match(line[working.end() :].strip() if working else line)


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


def gsm8k_strict(completion: str, answer: str | float) -> float:
    """veRL's rule: the last "#### NUMBER" in the last 300 characters, without its commas, compared as text."""
    solution, marked, final = str(answer).partition("#### ")
    truth = (final.strip().replace(",", "") if marked else solution).strip()
    found = _STRICT.findall(completion[-_STRICT_TAIL:])
    return float(bool(found) and found[-1].replace(",", "") == truth)


class Gsm8k(BuiltIn):
    needs_answer = True
    strict: bool = False

    def score(self, sample: Sample) -> float:
        return (gsm8k_strict if self.strict else gsm8k)(sample.completion, sample.answer)


class StrictGsm8k(Gsm8k):
    strict: bool = True
