"""A run's stored state: the ledger, and the files that follow from it."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import yaml

from oarlock.orchestrator.batch_log import BatchLog
from oarlock.orchestrator.ledger import Ledger, Metrics
from oarlock.run_folder import RunFolder, step_of
from oarlock_common.files import remove, write_text
from oarlock_common.settings import JobSettings


class RunStore:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.ledger = Ledger(folder.ledger)
        self.batches = BatchLog(folder.batches)

    def begin(self, settings: JobSettings, inputs: Mapping[str, str], skipped: Mapping[int, str]) -> None:
        """Records the settings, and makes the derived files agree with the ledger again after any crash."""
        self.ledger.record_settings(settings.model_dump_json(), inputs, skipped)
        text = yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        write_text(self.folder.job_file, text)
        write_text(self.folder.metrics, _lines(self.ledger.step_metrics()))
        self._write_evaluations()
        step = self.ledger.last_committed()
        if self.batches.path(step).exists() and not self.folder.samples(step).exists():
            self.batches.copy(step, self.folder.samples(step))

    def commit(self, step: int, weights_hash: str, metrics: Metrics) -> Metrics:
        metrics = _finite(metrics)
        self.ledger.commit(step, weights_hash, metrics)
        with self.folder.metrics.open("a", encoding="utf-8") as file:
            file.write(_lines([metrics]))
        self.batches.copy(step, self.folder.samples(step))
        return metrics

    def record_evaluation(self, step: int, metrics: Metrics) -> None:
        self.ledger.record_evaluation(step, _finite({"step": step, **metrics}))
        self._write_evaluations()

    def _write_evaluations(self) -> None:
        write_text(self.folder.evaluations, _lines(self.ledger.evaluations()))

    def stale_checkpoints(self) -> list[Path]:
        """Those that the ledger has forgotten or never heard of, and writes that were cut short."""
        kept, present = self.ledger.checkpoints(), list(self.folder.checkpoints.iterdir())
        return [path for path in present if path.name.startswith(".step-") or step_of(path) not in (None, *kept)]

    def prune(self, checkpoints: Iterable[Path], batches_through: int) -> None:
        """Touches no ledger, so it may run on another thread."""
        for path in checkpoints:
            remove(path)
        self.batches.prune(batches_through)


def _finite(metrics: Metrics) -> Metrics:
    """JSON has no NaN."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}


def _lines(entries: Iterable[Metrics]) -> str:
    return "".join(json.dumps(entry) + "\n" for entry in entries)
