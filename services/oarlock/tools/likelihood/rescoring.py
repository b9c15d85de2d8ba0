"""N-best rescoring: picks each utterance's best hypothesis, and measures the word or character error rate."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import jiwer

from oarlock.tools.likelihood.lines import Line, by_id, read_lines, read_scores
from oarlock_common.errors import InputError

_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Lao, Japanese and Chinese.


@dataclass(frozen=True)
class NBest:
    texts: dict[str, str]  # By hypothesis id.
    first_pass: dict[str, float]  # First-pass scores, by hypothesis id. Higher is better.
    hypotheses: dict[str, list[str]]  # Hypothesis ids, by utterance id.
    references: dict[str, str] | None  # Reference texts, by utterance id.

    @classmethod
    def read(cls, lines: list[Line], path: Path, scores: Path | None, are_costs: bool, reference: Path | None) -> Self:
        """Builds the n-best lists. A hypothesis's id is its utterance's id, a hyphen and a number."""
        texts = by_id(lines, path)
        first_pass = read_scores(scores) if scores else dict.fromkeys(texts, 0.0)
        if missing := next((name for name in texts if name not in first_pass), None):
            raise InputError(f"{scores} has no score for {missing!r}. Give one for every line of {path}.")
        references = by_id(read_lines(reference, with_ids=True), reference) if reference else None
        hypotheses: dict[str, list[str]] = {}
        for name in texts:
            hypotheses.setdefault(name if name in (references or ()) else re.sub(r"-\d+$", "", name), []).append(name)
        if references is not None and (unknown := next((each for each in hypotheses if each not in references), None)):
            raise InputError(f"{reference} has no line for the utterance {unknown!r}. Add one, or check the ids.")
        return cls(
            texts, {name: -score if are_costs else score for name, score in first_pass.items()}, hypotheses, references
        )

    def best(self, model_scores: Mapping[str, float], weight: float) -> dict[str, str]:
        """Picks each utterance's hypothesis with the highest first-pass + weight * model score; the first on a tie."""
        return {
            utterance: max(names, key=lambda name: self.first_pass[name] + weight * model_scores[name])
            for utterance, names in self.hypotheses.items()
        }

    @property
    def usual_unit(self) -> str:
        return "char" if _UNSPACED.search("".join((self.references or {}).values())) else "word"

    def error_rate(self, chosen: Mapping[str, str], unit: str) -> float:
        """Returns the WER or CER of the chosen hypotheses.

        An utterance with no hypothesis counts as having an empty one. CER ignores spaces.
        """
        assert self.references is not None
        joiner = "" if unit == "char" else " "
        said = [joiner.join(text.split()) for text in self.references.values()]
        heard = [joiner.join(self.texts[chosen[name]].split()) if name in chosen else "" for name in self.references]
        return float((jiwer.cer if unit == "char" else jiwer.wer)(said, heard))
