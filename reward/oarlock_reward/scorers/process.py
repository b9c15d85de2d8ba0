"""A process reward model (PRM), which scores each step of a completion, run in a worker process."""

import math
import statistics
from collections.abc import Callable
from typing import Any, Literal

from oarlock_common.config.objective_settings import PrmSettings
from oarlock_common.formats import judging
from oarlock_reward.samples import Sample
from oarlock_reward.scorers.model import ModelOptions, ModelScorer

_WHOLE: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "mean": statistics.fmean,
    "product": math.prod,
    "last": lambda chances: chances[-1],
}


class ProcessOptions(ModelOptions):
    steps: Literal["min", "mean", "product", "last"] = "min"


class ProcessScorer(ModelScorer):
    options_class = ProcessOptions

    def _class_name(self) -> str:
        self._prm = self._format.prm or PrmSettings()
        return "AutoModelForCausalLM" if self._prm.placeholder else "AutoModelForTokenClassification"

    def _prepare(self) -> str:
        prm = self._prm
        self._good, self._bad = judging.reward_token_ids(self._tokenizer, prm) if prm.placeholder else (1, 0)
        return f"the {self._options.steps} of its steps' chances"

    def _encode(self, sample: Sample) -> tuple[list[int], bool, Any]:
        """Splits the completion into steps, and returns the ids, whether they were truncated, and step positions.

        An empty completion is one empty step. A long text is truncated on the left, and the steps there are left out.
        """
        prm = self._prm
        prompt = self._as_text(self._prompt(sample))
        text = sample.transcript.replace(prm.placeholder, "") if prm.placeholder else sample.transcript
        steps = [step for step in text.split(prm.separator) if step.strip()] or [""]
        if prm.placeholder:
            marked = prm.separator.join(f"{step.rstrip()} {prm.placeholder}" for step in steps)
            ids, places = judging.marked_steps(self._tokenizer, f"{prompt} {marked}", prm.placeholder)
        else:
            ids, places = judging.separated_steps(self._tokenizer, prompt, steps, prm.separator)
        excess = max(0, len(ids) - self._max_length)
        return ids[excess:], excess > 0, [place - excess for place in places[-len(steps) :] if place >= excess]

    def _scores(self, inputs: dict[str, Any], details: list[Any]) -> list[float]:
        scores = []
        for row, places in enumerate(details):  # One at a time, since a language model's logits are large.
            ids = inputs["input_ids"][row : row + 1, : places[-1] + 1]
            logits = self._model(input_ids=ids).logits[0, places].float()
            scores.append(
                _WHOLE[self._options.steps]((logits[:, self._good] - logits[:, self._bad]).sigmoid().tolist())
            )
        return scores
