"""A run's stored state: the ledger, and the files that follow from it."""

import json
import math
from collections.abc import Iterable, Mapping

import yaml

from oarlock.orchestrator.batch_log import BatchLog
from oarlock.orchestrator.ledger import Ledger, Metrics
from oarlock.run_folder import RunFolder
from oarlock_common.files import write_text
from oarlock_common.settings import JobSettings


class RunStore:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.ledger = Ledger(folder.ledger)
        self.batches = BatchLog(folder.batches)

    def begin(self, settings: JobSettings, inputs: Mapping[str, str], skipped: Mapping[int, str]) -> None:
        """Records the settings, and makes the derived files agree with the ledger again after any crash."""
        self.ledger.record_settings(settings.model_dump_json(), inputs, skipped)
        self._eval_setup = inputs["eval"]
        unused = set() if settings.samples_answers else {"reward", "rollout", "kl"}
        text = yaml.safe_dump(settings.model_dump(mode="json", exclude=unused), sort_keys=False, allow_unicode=True)
        write_text(self.folder.job_file, text)
        write_text(self.folder.metrics, _lines(self.ledger.step_metrics()))
        self._write_evaluations()

    def commit(self, step: int, weights_hash: str, metrics: Metrics) -> Metrics:
        metrics = _finite(metrics)
        self.ledger.commit(step, weights_hash, metrics)
        with self.folder.metrics.open("a", encoding="utf-8") as file:
            file.write(_lines([metrics]))
        return metrics

    def write_samples(self, step: int, with_tokens: bool) -> None:
        """For a committed step. Does nothing if they are there."""
        if self.batches.path(step).exists() and not self.folder.samples(step).exists():
            self.batches.copy(step, self.folder.samples(step), with_tokens)

    def record_evaluation(self, step: int, metrics: Metrics) -> Metrics:
        metrics = _finite({"step": step, **metrics, "setup": self._eval_setup})
        self.ledger.record_evaluation(step, metrics)
        self._write_evaluations()
        return metrics

    def comparable_evaluations(self) -> list[Metrics]:
        """Those made on the present held-out rows, in the present way."""
        return [metrics for metrics in self.ledger.evaluations() if metrics["setup"] == self._eval_setup]

    def is_evaluated(self, step: int) -> bool:
        return any(metrics["step"] == step for metrics in self.comparable_evaluations())

    def _write_evaluations(self) -> None:
        write_text(self.folder.evaluations, _lines(self.ledger.evaluations()))


def _finite(metrics: Metrics) -> Metrics:
    """JSON has no NaN."""
    nested = {name: _finite(value) for name, value in metrics.items() if isinstance(value, dict)}
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()} | nested


def _lines(entries: Iterable[Metrics]) -> str:
    return "".join(json.dumps(entry) + "\n" for entry in entries)
