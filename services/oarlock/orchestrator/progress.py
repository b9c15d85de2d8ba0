"""Shows a job's progress: a bar on a terminal, plain lines otherwise, and gauges for Prometheus."""

import contextlib
import datetime
import logging
import statistics
import sys
from collections import deque
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console

from oarlock.orchestrator.ledger import Metrics
from oarlock.orchestrator.metrics import JobMetrics

log = logging.getLogger(__name__)


class TerminalHandler(logging.Handler):
    """Writes to whatever stderr now is, so that lines land above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "shown_by_bar", False):
            prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
            text = record.getMessage() + (
                f"\n{logging.Formatter().formatException(record.exc_info)}" if record.exc_info else ""
            )
            with contextlib.suppress(OSError):
                print(prefix + text, file=sys.stderr, flush=True)


class Progress:
    def __init__(self, done: int, last_step: int, metrics: JobMetrics) -> None:
        self._last_step, self._metrics = last_step, metrics
        self._recent_seconds: deque[float] = deque(maxlen=20)
        self._on_terminal = sys.stderr.isatty()
        self._bar = bars.Progress(
            bars.TextColumn("step {task.completed}/{task.total}"),
            bars.BarColumn(bar_width=20),
            bars.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, markup=False, highlight=False, soft_wrap=True),
            auto_refresh=False,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", completed=done, total=last_step)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with self._bar if self._on_terminal else contextlib.nullcontext():
            yield

    def step(self, metrics: Metrics) -> None:
        self._metrics.record_step(metrics)
        self._recent_seconds.append(metrics["seconds"])
        left_s = round(statistics.fmean(self._recent_seconds) * (self._last_step - metrics["step"]))
        figures = (
            f"reward {metrics['reward']:.3f}  {metrics['tokens_per_second']:,.0f} tokens/s  "
            f"{datetime.timedelta(seconds=left_s)} left"
        )
        self._bar.update(self._task, completed=metrics["step"], description=figures, refresh=self._on_terminal)
        log.info("step %d/%d  %s", metrics["step"], self._last_step, figures, extra={"shown_by_bar": self._on_terminal})

    def evaluation(self, step: int, metrics: Metrics) -> None:
        self._metrics.record_evaluation(metrics)
        log.info("%s", describe_evaluation({"step": step, **metrics}))


def describe_evaluation(metrics: Metrics) -> str:
    return f"held-out reward at step {metrics['step']}: {metrics['reward']:.3f} ({metrics['samples']} prompts)"
