"""Reads and checks all that a job starts from, before any model is loaded."""

import logging
import math
from dataclasses import dataclass

from oarlock.data.prompts import PromptSet
from oarlock.data.rows import open_rows
from oarlock.data.tokens import Tokens
from oarlock.models import ModelFolder, resolve_model
from oarlock.orchestrator import defaults
from oarlock.orchestrator.rewards import read_scorer
from oarlock_common.settings import JobSettings
from oarlock_protos.v1.reward_pb2 import Scorer

log = logging.getLogger(__name__)

_PROBE_TEXT = "A boat with 4 rowers covers 12 miles of the river in 3 hours, so it goes at about the pace of a walk."
_PROBE_TOKENS = 32


@dataclass(frozen=True)
class Inputs:
    settings: JobSettings
    model: ModelFolder
    tokens: Tokens
    train: PromptSet
    held_out: PromptSet | None
    scorer: Scorer

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"model": self.model.fingerprint, "data": self.train.fingerprint, "reward": self.scorer.version}

    @property
    def argument_names(self) -> set[str]:
        """What a reward function may ask for."""
        return self.train.argument_names & (self.held_out or self.train).argument_names

    @property
    def probe_ids(self) -> list[int]:
        return self.tokens.text_ids(_PROBE_TEXT)[: min(_PROBE_TOKENS, (self.settings.data.max_length or 0) - 1)]


def read_inputs(settings: JobSettings) -> Inputs:
    """Slow, and free of the event loop. The quick checks come first."""
    scorer, data = read_scorer(settings.reward.use), settings.data
    train_rows = open_rows(data.train, data.config, data.train_split)
    eval_rows = open_rows(data.eval, data.config, data.eval_split) if data.eval else None
    model = resolve_model(settings.model)
    settings = defaults.for_model(settings, model)
    tokens = Tokens(model, data)
    train, held_out = PromptSet(data.train, train_rows, tokens, settings.data, data.limit), None
    _report_lengths("data.train", train, settings)
    if data.eval and eval_rows is not None:
        held_out = PromptSet(data.eval, eval_rows, tokens, settings.data, settings.eval.limit)
        _report_lengths("data.eval", held_out, settings)
    return Inputs(settings, model, tokens, train, held_out, scorer)


def _report_lengths(name: str, prompts: PromptSet, settings: JobSettings) -> None:
    if prompts.skipped:
        first = next(iter(prompts.skipped.values()))
        log.warning("%s: %d row(s) are skipped as too long. The first: %s.", name, len(prompts.skipped), first)
    longest = (settings.data.max_length or 0) - settings.rollout.max_new_tokens
    if squeezed := sum(length > longest for length in prompts.lengths):
        log.warning(
            "%s: data.max_length leaves %d row(s) fewer than rollout.max_new_tokens to answer in.", name, squeezed
        )


def describe_step(settings: JobSettings, rows: int) -> str:
    """Such as "256 prompts x 5 = 1280 samples, 2 updates a step"."""
    train, group = settings.train, settings.rollout.group_size
    prompts = min(train.batch_size, rows)
    updates = math.ceil(prompts / (train.mini_batch_size or prompts)) * train.update_epochs
    samples = _count(prompts * group, "sample")
    return f"{_count(prompts, 'prompt')} x {group} = {samples}, {_count(updates, 'update')} a step"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
