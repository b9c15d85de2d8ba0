"""The `math` reward: equivalence by math-verify. Its timeouts use signals, so it runs on a worker's main thread."""

import functools
import re
from decimal import Decimal
from typing import Any

from oarlock_common.errors import InputError
from oarlock_reward.samples import Sample
from oarlock_reward.scorers.base import BuiltIn

_DELIMITED = re.compile(r"\\boxed|\\fbox|(?<!\\)\$.*(?<!\\)\$|\\\(|\\\[|\b[Aa]nswer\b", re.DOTALL)
_EXPONENT = re.compile(r"-?\d+(?:\.\d+)?[eE][-+]?\d{1,3}")


@functools.lru_cache(256)
def _truth(answer: str) -> list[Any]:
    from math_verify import parse

    # A label is often bare LaTeX, in which the parser would see only the last plain number.
    final = answer.rpartition("####")[2].strip()
    final = format(Decimal(final), "f") if _EXPONENT.fullmatch(final) else final  # In LaTeX, that e would be Euler's.
    if not (parsed := parse(final if _DELIMITED.search(final) else rf"\boxed{{{final}}}", raise_on_error=True)):
        raise ValueError(f"the row's answer has no mathematics in it: {answer[:80]!r}")
    return parsed


def equivalent(completion: str, answer: str | float) -> float:
    """Returns 1 if the completion is mathematically equivalent to the answer, else 0.

    Raises if the check times out, which math-verify would otherwise report as a wrong answer.
    """
    from math_verify import parse, verify

    truths = _truth(str(answer))
    candidates = parse(completion, raise_on_error=True)
    for truth, candidate in ((truth, candidate) for truth in truths for candidate in candidates):
        try:
            if verify(truth, candidate, raise_on_error=True):
                return 1.0
        except (TypeError, AttributeError, NotImplementedError):  # SymPy's way to say that a set is no number.
            continue
    return 0.0


class Maths(BuiltIn):
    needs_answer = True

    def prepare(self) -> None:
        try:
            equivalent(r"\boxed{\frac{x}{2}}", "0.5x")
        except ImportError:
            raise InputError("It needs math-verify. Install Oarlock with the `reward` extra.") from None

    def score(self, sample: Sample) -> float:
        return equivalent(sample.completion, sample.answer)
