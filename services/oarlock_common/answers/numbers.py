"""Reads numbers as people, spreadsheets and LaTeX write them, and compares them by relative size."""

import re
import unicodedata
from fractions import Fraction

from oarlock_common.answers.extraction import FinalAnswer

_MAX_DIGITS = 300
_SAME = Fraction(1, 10**12)  # What a float loses.
_ROUNDED = Fraction(5, 10**6)  # What six significant digits lose.

_SIGNS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'", "\u2044": "/", "\u066b": ".", "\u066c": ","})
_LATEX_FRACTION = re.compile(r"(\d{0,30}) ?\\[dt]?frac(?:\{(\d{1,30})\}|(\d))(?:\{(\d{1,30})\}|(\d))")
_MIXED_FRACTION = re.compile(r"(?<![\d.,/])(\d{1,30}) (\d{1,2})/([1-9]\d{0,2})(?![\d/])")
_LATEX_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))")
_POWER_OF_TEN = re.compile(r"(?<=\d) ?(?:\\times|\\cdot|[*x\u00d7]) ?10\^\{?([-+]?\d{1,3})\}?")
_SUPERSCRIPT = re.compile(r"[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_POWER = re.compile(r"(?<![\d.])([1-9]\d{0,5})\^(?:\{(-?\d{1,2})\}|(\d{1,2})(?!\d))")
_NOT_RATIONAL = re.compile(r"\\(sqrt|pi|log|ln|sin|cos|tan|infty|pm)|[\u221a\u03c0]")
_UNIT_POWER = re.compile(r"(?<=[a-z}])\^\{?\d\}?")
_VULGAR = re.compile(r"(?<=\d)(?=[\u00bc-\u00be\u2150-\u215e])")

# A number in running text. The look-behinds keep the hyphen of "10-4" from being a sign, and "so.5" from being 0.5.
_IN_TEXT = re.compile(
    r"""
    (?P<minus> (?<![\w)]) - )?
    [$€£]?
    (?P<value> (?: \d{1,3} (?: ,\d{3} )+ (?!\d) (?: \.\d+ )? | \d+ (?: \.\d+ )? | (?<![\w.]) \.\d+ )
        (?: [eE][-+]?\d{1,3} (?!\d) )? )
    (?: / (?P<divisor> [1-9]\d* ) )?
    """,
    re.VERBOSE,
)
_SUM = re.compile(r"(?:[\d\s$.,+*/x()-]*|\$?\d[\w $.,]{0,40}[-+*/][\w $.,+*/-]{1,80})=")
_CELL = re.compile(
    r"(?P<open>\()?(?P<sign>[-+])?[$€£¥]? ?(?P<later_sign>-)?(?P<digits>[\d.,][\d.,' ]*?)"
    r"(?:[eE](?P<power>[-+]?\d{1,3}))? ?[$€£¥]?(?(open)\))"
)
# The marks between thousands, and the decimal mark that goes with them. The first that fits counts.
_LOCALES = [
    (re.compile(rf"(?:\d*|[1-9]\d{{0,2}}(?:(?:,\d\d)*{group}\d{{3}})+)(?:{re.escape(point)}\d*)?"), group, point)
    for group, point in ((",", "."), ("[ ']", "."), (r"\.", ","), ("[ ']", ","))
]
# A number whose one mark could divide thousands or be the decimal mark.
ONE_MARK = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


def cell_number(text: str) -> Fraction | None:
    """Returns the value of a text that is one number as a spreadsheet or some locale writes it, or else None.

    Parentheses mean a negative number. `1,234` is over a thousand, and `1.234` is not.
    """
    plain = _plain(text).strip()
    if len(plain) > _MAX_DIGITS or not (found := _CELL.fullmatch(plain)) or not re.search(r"\d", found["digits"]):
        return None
    for form, group, point in _LOCALES:
        if form.fullmatch(found["digits"]):
            value = Fraction(re.sub(group, "", found["digits"]).replace(point, ".").replace(",", ""))
            value *= Fraction(10) ** int(found["power"] or 0)
            return -value if found["open"] or "-" in (found["sign"], found["later_sign"]) else value
    return None


def has_decimal_comma(text: str) -> bool:
    """Returns whether a text is a number whose comma can only be a decimal mark."""
    return bool(re.search(r",(\d{1,2}|\d{4,})\D*$|^-?0,\d|\..*,", text)) and cell_number(text) is not None


def numbers_in(text: str) -> list[Fraction | None]:
    """Returns the numbers in running text. One that is too long to read is None."""
    return [_value(found) for found in _IN_TEXT.finditer(_plain(text))]


def number_of(answer: FinalAnswer) -> Fraction | None:
    """Returns a final answer's number: the one that follows its marker, or else its last."""
    text = _plain(answer.text).strip("*` ")
    if answer.is_marked:
        if _NOT_RATIONAL.search(text.rpartition("=")[2]):
            return None
        if (whole := cell_number(text.strip("()"))) is not None:
            return whole
        result = text[working.end() :] if (working := _SUM.match(text)) else text
        if not answer.is_boxed and (found := _IN_TEXT.match(result.lstrip("\\( "))):
            return _value(found)
    return [None, *numbers_in(text)][-1]


def are_equal(first: Fraction, second: Fraction, rounded: bool | None = None) -> bool:
    """Returns whether two numbers are equal, relative to their size. Whole numbers must be the same.

    If `rounded`, six significant digits are enough. By default that is so if just one has an exact decimal form.
    """
    if first.denominator == second.denominator == 1 and not rounded:
        return first == second
    if rounded is None:
        rounded = is_decimal(first) != is_decimal(second) and 1 not in (first.denominator, second.denominator)
    return abs(first - second) <= (_ROUNDED if rounded else _SAME) * max(abs(first), abs(second))


def is_decimal(number: Fraction) -> bool:
    return 10 ** number.denominator.bit_length() % number.denominator == 0


def with_latex_powers(text: str) -> str:
    """Returns the text with its superscript digits as LaTeX's powers."""
    return _SUPERSCRIPT.sub(lambda found: f"^{{{unicodedata.normalize('NFKC', found[0]).translate(_SIGNS)}}}", text)


def _plain(text: str) -> str:
    """Returns the text with its numbers in ASCII, and LaTeX's fractions and powers of ten as Python writes them."""
    text = _VULGAR.sub(" ", _SPACED_THOUSANDS.sub("", with_latex_powers(text)))
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS).replace("\\$", "$")
    text = _POWER_OF_TEN.sub(r"e\1", _LATEX_THOUSANDS.sub(",", text))
    text = _POWER.sub(lambda found: str(Fraction(found[1]) ** int(found[2] or found[3])), text)
    return _UNIT_POWER.sub("", _MIXED_FRACTION.sub(_improper, _LATEX_FRACTION.sub(_improper, text)))


def _improper(found: re.Match[str]) -> str:
    whole, top, bottom = (int(part or 0) for part in found.groups() if part is not None)
    return f"{' ' if found[0].startswith(' ') else ''}{whole * bottom + top}/{bottom}"


def _value(found: re.Match[str]) -> Fraction | None:
    if len(found[0]) > _MAX_DIGITS:
        return None
    value = Fraction(found["value"].replace(",", "")) / int(found["divisor"] or 1)
    return -value if found["minus"] else value
