"""The orchestrator's state across restarts: its term (a count of its starts), its jobs, and the replica counts."""

import contextlib
import json
import sqlite3
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.state.resume import read_stored
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import InputError, OarlockError
from oarlock_protos.v1.orchestrator_pb2 import Term
from oarlock_protos.v1.reward_pb2 import Scorer

FORMAT = 1
ENDED = ("done", "failed", "cancelled")
MAX_ENDED_JOBS = 200
_SCHEMA = f"""
BEGIN;
CREATE TABLE term (cluster TEXT NOT NULL, number INTEGER NOT NULL);
INSERT INTO term VALUES (lower(hex(randomblob(8))), 0);
CREATE TABLE jobs (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT UNIQUE NOT NULL,
    settings TEXT NOT NULL,
    scorer BLOB NOT NULL,
    allow_changes INTEGER NOT NULL,
    state TEXT NOT NULL,
    step INTEGER NOT NULL,
    error TEXT NOT NULL,
    exit_status INTEGER NOT NULL,
    crashes INTEGER NOT NULL
);
CREATE TABLE replicas (role TEXT PRIMARY KEY, count INTEGER NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass
class QueuedJob:
    id: str
    settings: JobSettings
    scorer: Scorer
    allow_changes: bool
    state: str = "queued"  # Or "running", "paused", or one of ENDED.
    step: int = 0  # The step at which it last stopped.
    error: str = ""
    exit_status: int = 0
    crashes: int = 0  # Times that a restarted orchestrator has resumed it since it last committed a step.


class JobQueue:
    """The persistent job queue, in SQLite. Opening it begins a new term. The caller holds the folder's lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._errors():
            self._db = sqlite3.connect(path)
            self._db.execute("PRAGMA synchronous = EXTRA")
            if (found := self._db.execute("PRAGMA user_version").fetchone()[0]) == 0:
                self._db.executescript(_SCHEMA)
            elif found > FORMAT:
                raise InputError(f"{path} was written by a later Oarlock (format {found}). Upgrade to use it.")
            self._write("UPDATE term SET number = number + 1")
            cluster, number = self._db.execute("SELECT * FROM term").fetchone()
            self.term = Term(cluster=cluster, number=number)
            self.replicas: dict[str, int] = dict(self._db.execute("SELECT * FROM replicas"))
            self.jobs = {  # In queue order.
                name: _job(name, *columns)
                for _, name, *columns in self._db.execute("SELECT * FROM jobs ORDER BY position")
            }

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise OarlockError(f"The job queue {self._path} cannot be used: {error}.") from None

    def _write(self, query: str, *arguments: object) -> None:
        with self._errors(), self._db:
            self._db.execute(query, arguments)

    def add(self, job: QueuedJob) -> None:
        """Adds a job at the end of the queue, replacing any with the same id."""
        self._write("INSERT OR REPLACE INTO jobs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", job.id, *_columns(job))
        self.jobs.pop(job.id, None)
        self.jobs[job.id] = job

    def trim(self, keep: Collection[str]) -> None:
        """Forgets the ended jobs that were submitted longest ago."""
        ended = [job for job in self.jobs.values() if job.state in ENDED and job.id not in keep]
        for old in ended[:-MAX_ENDED_JOBS]:
            self._write("DELETE FROM jobs WHERE id = ?", old.id)
            del self.jobs[old.id]

    def save(self, job: QueuedJob) -> None:
        names = "settings, scorer, allow_changes, state, step, error, exit_status, crashes"
        self._write(f"UPDATE jobs SET ({names}) = (?, ?, ?, ?, ?, ?, ?, ?) WHERE id = ?", *_columns(job), job.id)

    def scale(self, role: str, count: int) -> None:
        self._write("INSERT OR REPLACE INTO replicas VALUES (?, ?)", role, count)
        self.replicas[role] = count

    def forget(self) -> None:
        """Deletes all the jobs and the replica counts."""
        self._write("DELETE FROM jobs")
        self.forget_counts()
        self.jobs = {}
        self.replicas = {}

    def forget_counts(self) -> None:
        """Deletes the stored replica counts, with effect from the next start."""
        self._write("DELETE FROM replicas")


def _job(name: str, settings: str, scorer: bytes, *rest: Any) -> QueuedJob:
    job = QueuedJob(name, JobSettings.model_validate_json(settings), Scorer.FromString(scorer), *rest)
    if job.step or job.state == "running":  # Until it has started, all that the first release stored counts as given.
        job.settings = read_stored(json.loads(settings))
    return job


def _columns(job: QueuedJob) -> tuple[object, ...]:
    inputs = (job.settings.model_dump_json(), job.scorer.SerializeToString(), job.allow_changes)
    return *inputs, job.state, job.step, job.error, job.exit_status, job.crashes
