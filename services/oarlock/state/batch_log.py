"""The batch log: every step's batch as Parquet, kept for as long as a resume from a checkpoint might replay it."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq

from oarlock.records.run_folder import step_name, step_of
from oarlock.state.samples import SCHEMA, Sample, SampleWriter, read_rows
from oarlock_common.errors import OarlockError
from oarlock_common.fault_points import fault_point
from oarlock_common.files import atomic_write, hash_file
from oarlock_common.formats.packed_tokens import LOGGED_FIELDS

__all__ = ["FOR_THE_LEARNER", "SCHEMA", "BatchLog", "Sample", "prune_oldest", "write_samples"]

FOR_THE_LEARNER = LOGGED_FIELDS


def write_samples(path: Path, samples: Sequence[Sample]) -> None:
    with atomic_write(path) as aside:
        _complete(SampleWriter(aside), samples)


def _complete(writer: SampleWriter, samples: Sequence[Sample]) -> str:
    """Writes those of the samples that `writer` does not have yet, closes its file, and returns the file's hash."""
    written = set(writer.samples)
    try:
        writer.add([sample for sample in samples if sample not in written])
        return writer.finish()
    finally:
        writer.abandon()


def prune_oldest(folder: Path, limit_bytes: float) -> None:
    """Removes the files of a folder's earliest steps, but never the last's, until the rest fit in `limit_bytes`."""
    paths = sorted(folder.glob("step-*.parquet"), key=lambda path: step_of(path) or 0)
    size = sum(path.stat().st_size for path in paths)
    for path in paths[:-1]:
        if size > limit_bytes:
            size -= path.stat().st_size
            path.unlink()


class BatchLog:
    """The files of the log. A large batch's rows are in the order in which its groups finished."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._drafts: dict[int, SampleWriter] = {}  # By step.
        self.written_bytes = 0

    def path(self, step: int) -> Path:
        return self._folder / f"{step_name(step)}.parquet"

    def _draft_path(self, step: int) -> Path:
        return self._folder / f".{step_name(step)}.draft"

    def write_ahead(self, step: int, samples: Sequence[Sample]) -> None:
        """Adds samples that a step will probably have to its draft, which leaves less for `write` to do."""
        try:
            if step not in self._drafts:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._drafts[step] = SampleWriter(self._draft_path(step))
            self._drafts[step].add(samples)
        except OSError:  # If the cause lasts, `write` reports it.
            self._discard_draft(step)

    def write(self, step: int, samples: Sequence[Sample]) -> str:
        """Writes a step's batch, and returns the file's hash once it is on disk.

        The draft is used only if each of its samples is one of these very objects, so the file has exactly `samples`.
        """
        if (draft := self._drafts.get(step)) and len({*draft.samples} & {*samples}) < len(draft.samples):
            self._discard_draft(step)
        with atomic_write(self.path(step)) as aside:
            if draft := self._drafts.pop(step, None):
                self._draft_path(step).rename(aside)
            batch_hash = _complete(draft or SampleWriter(aside), samples)
            fault_point("writing_batch", step=step)
        self.written_bytes += self.path(step).stat().st_size
        return batch_hash

    def _discard_draft(self, step: int) -> None:
        with contextlib.suppress(OSError):
            self._draft_path(step).unlink()
        if draft := self._drafts.pop(step, None):
            draft.abandon()

    def discard_drafts(self) -> None:
        """Removes all drafts, with any that a crash has left."""
        for step in list(self._drafts):
            self._discard_draft(step)
        for path in self._folder.glob(".*.draft"):
            path.unlink()

    def bytes_after(self, step: int) -> int:
        return sum(path.stat().st_size for path in self._folder.glob("*.parquet") if (step_of(path) or 0) > step)

    def read(self, step: int, batch_hash: str) -> list[Sample]:
        """Returns a logged batch in the order of its groups, with only what the learner needs of each sample."""
        path = self.path(step)
        if not path.is_file() or hash_file(path) != batch_hash:
            raise OarlockError(
                f"The logged batch of step {step} is missing or damaged, so the run cannot be resumed exactly. "
                f"Restore {path}; in RL, a committed step has a copy under samples/."
            )
        samples = (Sample(**row) for row in read_rows(path, ["row", "epoch", "cut_off", *FOR_THE_LEARNER]))
        return sorted(samples, key=lambda sample: sample.group)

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
