"""The batch log: every step's batch as Parquet, kept for as long as a resume from a checkpoint might replay it."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from oarlock.records.run_folder import step_name, step_of
from oarlock_common.errors import OarlockError
from oarlock_common.fault_points import fault_point
from oarlock_common.files import atomic_write, hash_file
from oarlock_protos.v1.learner_pb2 import Example


@dataclass(frozen=True)
class Sample:
    """One row of the batch log: what the learner gets, and what a person needs in order to trace it."""

    row: int
    epoch: int
    group: int
    prompt_ids: list[int]
    completion_ids: list[int]
    cut_off: bool  # Truncated by the length limit.
    trained: list[bool] = field(default_factory=list)  # The loss mask over the completion. Empty means all of it.
    media: list[dict[str, Any]] = field(default_factory=list)  # See `ModelInput.as_prompt`.
    side: str = ""
    margin: float = 0.0
    targets: list[int] = field(default_factory=list)
    labels: list[float] = field(default_factory=list)
    # The rest are RL's.
    sampler_logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    advantage: float = 0.0
    no_verdict: bool = False  # Unscored: the reward gave it no score.
    prompt: str | None = None
    completion: str | None = None
    turns: str | None = None  # An episode's messages, as JSON.
    data_source: str | None = None
    arguments: str | None = None  # The row as the reward got it, as JSON.
    reward: float | None = None
    reward_error: str | None = None
    reward_parts: list[tuple[str, float]] = field(default_factory=list)
    reward_version: str | None = None
    environment_reward: float | None = None
    environment_error: str | None = None
    seed: int | None = None
    replica: str | None = None
    weights: list[str] = field(default_factory=list)  # "STEP:HASH", of the weights versions that sampled its group.

    def example(self) -> Example:
        return Example(**{name: getattr(self, name) for name in FOR_THE_LEARNER})


FOR_THE_LEARNER = [column.name for column in Example.DESCRIPTOR.fields if column.name != "known"]
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "epoch": pa.int64(),
        "group": pa.int64(),
        "prompt": pa.large_string(),
        "completion": pa.large_string(),
        "reward": pa.float64(),
        "reward_error": pa.string(),
        "reward_parts": pa.map_(pa.string(), pa.float64()),
        "reward_version": pa.string(),
        "environment_reward": pa.float64(),
        "environment_error": pa.string(),
        "turns": pa.large_string(),
        "data_source": pa.string(),
        "arguments": pa.large_string(),
        "advantage": pa.float64(),
        "no_verdict": pa.bool_(),
        "side": pa.string(),
        "margin": pa.float64(),
        "targets": pa.large_list(pa.int32()),
        "labels": pa.large_list(pa.float32()),
        "cut_off": pa.bool_(),
        "seed": pa.int64(),
        "replica": pa.string(),
        "prompt_ids": pa.large_list(pa.int32()),
        "completion_ids": pa.large_list(pa.int32()),
        "trained": pa.large_list(pa.bool_()),
        "sampler_logprobs": pa.large_list(pa.float32()),
        "versions": pa.large_list(pa.int64()),
        "weights": pa.large_list(pa.string()),
        "media": pa.large_list(pa.struct({"hash": pa.string(), "start": pa.int32(), "length": pa.int32()})),
    },
    metadata={"oarlock.format": "1"},
)


def write_samples(path: Path, samples: Sequence[Sample], before_renaming: Callable[[], object] = lambda: None) -> None:
    with atomic_write(path) as aside:
        pq.write_table(pa.Table.from_pylist([vars(sample) for sample in samples], SCHEMA), aside, compression="zstd")
        before_renaming()


def prune_oldest(folder: Path, limit_bytes: float) -> None:
    """Removes the files of a folder's earliest steps, but never the last's, until the rest fit in `limit_bytes`."""
    paths = sorted(folder.glob("step-*.parquet"), key=lambda path: step_of(path) or 0)
    size = sum(path.stat().st_size for path in paths)
    for path in paths[:-1]:
        if size > limit_bytes:
            size -= path.stat().st_size
            path.unlink()


class BatchLog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.written_bytes = 0

    def path(self, step: int) -> Path:
        return self._folder / f"{step_name(step)}.parquet"

    def write(self, step: int, samples: Sequence[Sample]) -> str:
        """Writes a step's batch, and returns the file's hash once it is on disk."""
        write_samples(self.path(step), samples, lambda: fault_point("writing_batch", step=step))
        self.written_bytes += self.path(step).stat().st_size
        return hash_file(self.path(step))

    def bytes_after(self, step: int) -> int:
        return sum(path.stat().st_size for path in self._folder.glob("*.parquet") if (step_of(path) or 0) > step)

    def read(self, step: int, batch_hash: str) -> list[Example]:
        path = self.path(step)
        if not path.is_file() or hash_file(path) != batch_hash:
            raise OarlockError(
                f"The logged batch of step {step} is missing or damaged, so the run cannot be resumed exactly. "
                f"Restore {path}; in RL, a committed step has a copy under samples/."
            )
        file = pq.ParquetFile(path)  # One that an earlier release wrote lacks the newer columns.
        table = file.read(columns=[name for name in FOR_THE_LEARNER if name in file.schema_arrow.names])
        return [Example(**row) for part in table.to_batches(max_chunksize=256) for row in part.to_pylist()]

    def copy(self, step: int, target: Path, with_tokens: bool) -> None:
        with atomic_write(target) as aside:
            if with_tokens:
                shutil.copyfile(self.path(step), aside)
            else:
                pq.write_table(pq.ParquetFile(self.path(step)).read(columns=["row", "epoch", "cut_off"]), aside)

    def prune(self, through_step: int) -> None:
        for path in self._folder.glob("*.parquet"):
            if (step := step_of(path)) is not None and step <= through_step:
                path.unlink()
