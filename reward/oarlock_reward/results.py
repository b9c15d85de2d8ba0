"""Validates what rewards return, and converts it to scores (`Verdict` messages).

A result that breaks its calling convention is rejected: never guessed, padded or made zero.
"""

import decimal
import itertools
import numbers
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

from oarlock_protos.v1.reward_pb2 import Verdict
from oarlock_reward.user_code import printable
from oarlock_reward.workers.handler import Unusable

MAX_EXTRAS = 64
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


def refusal(value: Any, expected: str) -> str:
    """Returns the error text for a result that is not what was `expected`."""
    return printable(f"returned {_BRIEF.repr(value)}") + ("" if value is None else f", not {expected}")


def finite_number(value: Any) -> float | None:
    if (shape := getattr(value, "shape", None)) is not None and all(size == 1 for size in shape):
        value = value.item()  # A NumPy or torch scalar.
    if isinstance(value, decimal.Decimal):
        value = float(value) if value.is_finite() else None
    return float(value) if isinstance(value, numbers.Real) and abs(float_or_inf(value)) <= sys.float_info.max else None


def float_or_inf(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        return float("inf")


def numeric_metrics(values: Mapping[Any, Any]) -> dict[str, float]:
    """Returns the entries that are finite numbers, as extra metrics: at most MAX_EXTRAS."""
    found = ((printable(str(name))[:100], finite_number(value)) for name, value in values.items())
    return dict(itertools.islice(((name, value) for name, value in found if value is not None), MAX_EXTRAS))


def one_verdict(result: Any) -> Verdict:
    """Converts a number, or a dict with a `score` and extra metrics, to a `Verdict`."""
    extras = {}
    if isinstance(result, Mapping) and "score" in result:
        result, extras = result["score"], numeric_metrics({name: result[name] for name in result if name != "score"})
    if (score := finite_number(result)) is None:
        return Verdict(error=refusal(result, "a finite number or a dict with one under 'score'"))
    return Verdict(score=score, extras=extras)


def number_verdict(result: Any) -> Verdict:
    score = finite_number(result)
    return Verdict(error=refusal(result, "a finite number")) if score is None else Verdict(score=score)


def _as_list(values: Any) -> list[Any] | None:
    return list(values) if isinstance(values, list | tuple) or getattr(values, "ndim", 0) >= 1 else None


def one_each(result: Any, count: int) -> list[Any]:
    """Returns `result` as a list of `count` scores. Other lengths raise, as they cannot be matched to samples."""
    if (values := _as_list(result)) is None:
        raise Unusable(refusal(result, "a list with a score for each completion"))
    if len(values) != count:
        raise Unusable(f"returned {len(values)} score(s) for {count} completion(s)")
    return values


def openrlhf_verdicts(result: Any, count: int) -> list[Verdict]:
    """Converts an OpenRLHF result to one `Verdict` per sample.

    `rewards` holds the scores; `scores` and `extra_logs` become extra metrics. Older functions return bare rewards.
    """
    if not isinstance(result, Mapping):
        result = {"rewards": result}
    if "rewards" not in result:
        raise Unusable(refusal(result, "a dict with 'rewards'"))
    rewards = result["rewards"]
    logs = result.get("extra_logs")
    rewards = [rewards] if count == 1 and _as_list(rewards) is None else one_each(rewards, count)
    columns = {}
    for name, value in {**(logs if isinstance(logs, Mapping) else {}), "scores": result.get("scores")}.items():
        values = _as_list(value)
        columns[name] = values if values and len(values) == count else [value] * count
    verdicts = [number_verdict(reward) for reward in rewards]
    for index, verdict in enumerate(verdicts):
        verdict.extras.update(numeric_metrics({name: values[index] for name, values in columns.items()}))
    return verdicts


def turn_reward(value: Any) -> float | None:
    """Validates the reward of one environment step. Returns None if the step gave none."""
    if (reward := finite_number(value)) is None and value is not None:
        raise Unusable(f"step {refusal(value, 'a finite number')}, as its reward")
    return reward
