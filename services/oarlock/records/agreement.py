"""Agreement metrics between two rewards on the same completions, held as sums so that steps can be added up."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

LARGEST = 5
_TEXT_SHOWN = 400


@dataclass(frozen=True)
class Pair:
    """One completion, with its scores from the job's reward and from the candidate."""

    step: int
    row: int
    prompt: str
    completion: str
    reward: float | None
    candidate: float | None
    error: str = ""  # Why the candidate left it unscored.


@dataclass
class Agreement:
    sums: dict[str, float] = field(default_factory=dict)
    largest: list[dict[str, Any]] = field(default_factory=list)
    first_error: str = ""

    def add_group(self, pairs: Sequence[Pair]) -> None:
        """Adds one prompt's completions to the sums."""
        both = [(p.reward, p.candidate) for p in pairs if p.reward is not None and p.candidate is not None]
        sums = Counter[str]()
        sums.update(samples=len(pairs), both=len(both), no_verdict=sum(pair.candidate is None for pair in pairs))
        sums["equal"] = sum(_order(a, b) == 0 for a, b in both)
        for (a, b), (other_a, other_b) in itertools.combinations(both, 2):
            orders = _order(a, other_a), _order(b, other_b)
            sums["ranked"] += orders != (0, 0)
            sums["ranked_alike"] += orders[0] == orders[1] != 0
            sums["reversed"] += orders[0] == -orders[1] != 0
        columns = zip(*((a, b, a * a, b * b, a * b, abs(a - b)) for a, b in both), strict=True)
        moments = dict(zip(("a", "b", "aa", "bb", "ab", "gap"), map(sum, columns), strict=False))
        differing = [_shown(p) for p in pairs if p.reward is not None and p.candidate is not None and _gap(vars(p))]
        self.add(Agreement({**sums, **moments}, differing, next((p.error for p in pairs if p.error), "")))

    def add(self, other: "Agreement") -> None:
        for name, value in other.sums.items():
            self.sums[name] = self.sums.get(name, 0) + value
        self.largest = sorted(self.largest + other.largest, key=_gap, reverse=True)[:LARGEST]
        self.first_error = self.first_error or other.first_error

    def report(self) -> dict[str, Any]:
        def mean(name: str, over: str = "both") -> float:
            return self.sums.get(name, 0) / self.sums[over] if self.sums.get(over) else math.nan

        a = mean("a")
        b = mean("b")
        spreads = mean("aa") - a * a, mean("bb") - b * b
        varies = spreads[0] > 1e-12 * mean("aa") and spreads[1] > 1e-12 * mean("bb")  # Beyond rounding.
        numbers = {
            "reward_mean": a,
            "candidate_mean": b,
            "agreement": mean("equal"),
            "mean_gap": mean("gap"),
            "correlation": (mean("ab") - a * b) / math.sqrt(spreads[0] * spreads[1]) if varies else math.nan,
            "ranked_alike": mean("ranked_alike", "ranked"),
            "reversed": mean("reversed", "ranked"),
        }
        return {
            **{name: int(self.sums.get(name, 0)) for name in ("samples", "no_verdict")},
            **{name: value if math.isfinite(value) else None for name, value in numbers.items()},
            "first_error": self.first_error or None,
            "largest": self.largest,
        }


def _order(a: float, b: float) -> int:
    return 0 if math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-9) else 1 if a > b else -1


def _gap(pair: dict[str, Any]) -> float:
    return abs(_order(pair["reward"], pair["candidate"]) * (pair["reward"] - pair["candidate"]))


def _shown(pair: Pair) -> dict[str, Any]:
    """Returns a pair for display. A long text keeps only its end, where the question or the final answer is."""
    texts = {name: getattr(pair, name) for name in ("prompt", "completion")}
    short = {name: text if len(text) <= _TEXT_SHOWN else f"...{text[-_TEXT_SHOWN:]}" for name, text in texts.items()}
    return {name: value for name, value in asdict(pair).items() if name != "error"} | short
