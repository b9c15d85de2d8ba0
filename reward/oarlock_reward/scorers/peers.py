"""Rewards that score as veRL's and TRL's own do, quirks included, so that an imported job's curves compare."""

import re

from oarlock_common.answers.extraction import closing_brace
from oarlock_reward.samples import Sample
from oarlock_reward.scorers.base import BuiltIn, Scores
from oarlock_reward.scorers.maths import Maths

# The rule of the MATH paper's code. Each pair is a pattern and its replacement, applied in order.
_MATH_STEPS = (
    (r"\n|\\!", ""),
    (r"\\\\", r"\\"),
    (r"[td]frac", "frac"),
    (r"\\left|\\right|\^\{\\circ\}|\^\\circ|\\\$", ""),
    (r"\\text\{ .*", ""),
    (r"\\%", ""),
    (r"(^|[ {])\.", r"\g<1>0."),
    (r"^[^=]{0,2}=(?=[^=]*$)", ""),
    (r"\\sqrt([^{])", r"\\sqrt{\1}"),
    (" ", ""),
    (r"\\frac([^{])([^{])", r"\\frac{\1}{\2}"),
    (r"\\frac([^{])", r"\\frac{\1}"),
    (r"^0\.5$", "1/2"),
    (r"^(0|-?[1-9]\d*)/(0|-?[1-9]\d*)$", r"\\frac{\1}{\2}"),
)
_DAPO_UNITS = (
    "square ways integers dollars mph inches hours km units \\ldots sue points feet minutes digits cents degrees cm gm "
    "pounds meters meals edges students childrentickets multiples"
)
# The rule of the Minerva paper, as DAPO applies it.
_DAPO_STEPS = (
    (r"(?s).*=", ""),
    ("an ", ""),
    ("a ", ""),
    (r"\.\$", "$"),
    (r"\\\$|\\ | ", ""),
    ("mbox", "text"),
    (r",?\\text\{and\}", ","),
    (r"\\text\{m\}", r"\\text{}"),
    *((re.escape(unit), "") for unit in _DAPO_UNITS.split()),
    (r"\\text\{(?:\n?s|\.|\n)\}|\\text\{\}(?:\^[23])?|\\mathrm\{th\}|\^\\circ|\^\{\\circ\}", ""),
    (r'\\;|,\\!|\{,\}|"|\\dots', ""),
    (r".*?\$(.*?)\$.*", r"\1"),
    *((rf"\\{command}\{{(.*?)\}}", r"\1") for command in ("text", "textbf", "overline")),
    (r"\\boxed\{(.*)\}", r"\1"),
    (r"frac([^{])(.)", r"frac{\1}{\2}"),
    (r"sqrt([^{])", r"sqrt{\1}"),
    (r"\$", ""),
)
_DAPO_TAIL = 300


def _rewritten(text: str, steps: tuple[tuple[str, str], ...]) -> str:
    for pattern, replacement in steps:
        text = re.sub(pattern, replacement, text)
    return text


def verl_math(completion: str, answer: str) -> float:
    """Returns 1 if the last box's content is the answer, as text, once both are spelled in a standard way."""
    _, spaced, unbraced = completion.rpartition("\\boxed ")
    _, boxed, rest = completion.rpartition("\\boxed")
    end = closing_brace(rest, 1) if boxed and rest.startswith("{") else None
    if not spaced and end is None:
        return 0.0
    said = unbraced.partition("$")[0] if spaced else rest[1:end]
    return float(_rewritten(said, _MATH_STEPS) == _rewritten(answer, _MATH_STEPS))


def verl_dapo(completion: str, answer: str) -> bool:
    """Returns whether the last `Answer:` line in the last 300 characters is the answer, as text without its units."""

    def standard(text: str) -> str:
        text = _rewritten(text, _DAPO_STEPS)
        return (digits if (digits := text.replace(",", "")).isdigit() else text).strip()

    lines = re.findall(r"answer\s*:\s*(.+)", completion[-_DAPO_TAIL:], re.IGNORECASE)
    return bool(lines) and standard(lines[-1]) == standard(answer)


class VerlMath(BuiltIn):
    needs_answer = True

    def score(self, sample: Sample) -> float:
        return verl_math(sample.completion, str(sample.answer))


class VerlDapo(BuiltIn):
    needs_answer = True

    def score(self, sample: Sample) -> Scores:
        is_right = verl_dapo(sample.completion, str(sample.answer))
        return {"score": 1.0 if is_right else -1.0, "acc": float(is_right)}


class TrlAccuracy(BuiltIn):
    """TRL's `accuracy_reward`. It reads `solution` if the row has that column, and abstains if it cannot parse it."""

    needs_answer = True

    def prepare(self) -> None:
        Maths().prepare()

    def score(self, sample: Sample) -> float | None:
        from latex2sympy2_extended import NormalizationConfig
        from math_verify import LatexExtractionConfig, parse, verify

        if not (truth := parse(str(sample.row.get("solution") or sample.answer), parsing_timeout=10)):
            return None
        anchored = LatexExtractionConfig(
            normalization_config=NormalizationConfig(units=True),
            boxed_match_priority=0,
            try_extract_without_anchor=False,
        )
        return float(
            verify(truth, parse(sample.completion, [anchored], extraction_mode="first_match", parsing_timeout=10))
        )
