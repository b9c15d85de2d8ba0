"""Where everything lies in a run folder."""

import fcntl
import os
from dataclasses import dataclass
from pathlib import Path

from oarlock_common.cluster import announced
from oarlock_common.errors import InputError


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def job_file(self) -> Path:
        return self.root / "job.yaml"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def evaluations(self) -> Path:
        return self.root / "eval.jsonl"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def prometheus_targets(self) -> Path:
        return self.root / "prometheus-targets.json"

    @property
    def state(self) -> Path:
        return self.root / "state"

    @property
    def ledger(self) -> Path:
        return self.state / "ledger.sqlite"

    @property
    def batches(self) -> Path:
        return self.state / "batches"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def best_checkpoint(self) -> Path:
        """A link to one of the others."""
        return self.checkpoints / "best"

    @property
    def tensorboard(self) -> Path:
        return self.root / "tensorboard"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / step_name(step)

    def samples(self, step: int) -> Path:
        return self.root / "samples" / f"{step_name(step)}.parquet"

    def log(self, service: str) -> Path:
        return self.root / "logs" / f"{service}.log"

    def claim(self) -> None:
        """Creates the folder if need be, and locks it for as long as this process lives."""
        ours = (self.job_file, self.metrics, self.evaluations, self.model, self.checkpoints, self.samples(0).parent)
        if not self.ledger.exists() and (taken := [path.name for path in ours if path.exists()]):
            raise InputError(
                f"{self.root} has no Oarlock ledger, but has {', '.join(taken)}, which a run would overwrite. "
                "Choose another output_dir."
            )
        try:
            for folder in (self.state, self.log("").parent):
                folder.mkdir(parents=True, exist_ok=True)
            fcntl.flock(os.open(self.state / "lock", os.O_CREAT | os.O_RDWR, 0o644), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            owner = f" (process {entry[1]})" if (entry := announced(self.root)) else ""
            raise InputError(
                f"A job is already running in {self.root}{owner}. Stop it, or choose another output_dir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to output_dir {self.root}: {error.strerror}. Choose another.") from None


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def step_of(path: Path) -> int | None:
    """The step in a name that `step_name` made."""
    digits = path.name.removesuffix(".parquet").removeprefix("step-")
    return int(digits) if path.name.startswith("step-") and digits.isdigit() else None
