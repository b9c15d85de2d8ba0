"""The ledger: a run's source of truth, in SQLite. A step has happened if, and only if, it is committed here."""

import asyncio
import datetime
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from oarlock.data.order import Cursor
from oarlock.records import reward_history
from oarlock.records.run_folder import LEDGER_FORMAT
from oarlock_common.errors import InputError
from oarlock_common.fault_points import fault_point
from oarlock_common.formats.step_result import StepResult
from oarlock_common.tasks import to_the_end
from oarlock_protos.v1.reward_pb2 import Scorer

_SCHEMA = f"""
BEGIN;
CREATE TABLE run (id TEXT NOT NULL, started TEXT NOT NULL);
INSERT INTO run VALUES (lower(hex(randomblob(8))), datetime('now', 'localtime'));
-- A row for each start under new settings. `inputs` has the fingerprints of the model, the data and the reward.
CREATE TABLE settings (id INTEGER PRIMARY KEY, settings TEXT NOT NULL, inputs TEXT NOT NULL);
-- A row is an intent until it has `weights_hash` and `metrics`. The cursor is the one after the step.
CREATE TABLE steps (
    step INTEGER PRIMARY KEY,
    settings_id INTEGER NOT NULL REFERENCES settings,
    batch_hash TEXT NOT NULL,
    lr REAL NOT NULL,
    cursor_epoch INTEGER NOT NULL,
    cursor_offset INTEGER NOT NULL,
    rows TEXT NOT NULL,
    skipped TEXT NOT NULL,
    batch_metrics TEXT NOT NULL,
    weights_hash TEXT,
    metrics TEXT
);
CREATE TABLE skipped_rows (data TEXT, row INTEGER, reason TEXT NOT NULL, PRIMARY KEY (data, row));
CREATE TABLE checkpoints (step INTEGER PRIMARY KEY);
CREATE TABLE evaluations (step INTEGER PRIMARY KEY, metrics TEXT NOT NULL);
-- "loaded", or "kept" with no load: a learner's incarnation. "weights": a hash that the step's weights have had.
-- "learner failed": why. "memory savings": as JSON, what the learner has changed since it ran out of memory.
CREATE TABLE events (id INTEGER PRIMARY KEY, kind TEXT NOT NULL, step INTEGER NOT NULL, detail TEXT NOT NULL);
CREATE TABLE exports (step INTEGER PRIMARY KEY);
{reward_history.SCHEMA}
PRAGMA user_version = {LEDGER_FORMAT};
COMMIT;
"""

Metrics = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Intent:
    """A step's write-ahead record: with the logged batch, all that is needed to resend the step exactly."""

    step: int
    settings_json: str
    batch_hash: str
    lr: float
    cursor: Cursor
    batch_metrics: Metrics
    # Set once committed.
    weights_hash: str | None
    metrics: Metrics

    @property
    def result(self) -> StepResult:
        """What the learner made of the step. Empty until it is committed."""
        return StepResult.from_flat(self.metrics)


class Ledger:
    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, timeout=60, check_same_thread=False)
        self._path = path
        self._writer: Ledger | None = None
        self._writing = asyncio.Lock()
        self._committed_numerics: str | None = None  # Of the last commit here, to spare each a search of all events.
        self._db.execute("PRAGMA synchronous = EXTRA")
        found = self._value("PRAGMA user_version")
        if found == 0:
            self._db.executescript(_SCHEMA)
        elif found > LEDGER_FORMAT:
            raise InputError(f"{path} was written by a later Oarlock (format {found}). Upgrade to resume this run.")
        self.rewards = reward_history.RewardHistory(self._db)
        self.run_id: str = self._value("SELECT id FROM run")
        self.started = datetime.datetime.fromisoformat(self._value("SELECT started FROM run"))

    async def write(self, change: Callable[["Ledger"], T]) -> T:
        """Makes a change on a thread, through a second connection, since each change waits for the disk."""
        async with self._writing:
            self._writer = self._writer or Ledger(self._path)
            return await to_the_end(asyncio.to_thread(change, self._writer))

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._db.close()

    def _value(self, query: str, *arguments: Any) -> Any:
        row = self._db.execute(query, arguments).fetchone()
        return row[0] if row else None

    def _write(self, query: str, *arguments: Any) -> int:
        with self._db:
            return self._db.execute(query, arguments).rowcount

    def settings(self) -> tuple[dict[str, Any], dict[str, str]] | None:
        """The latest settings, and the fingerprints of their inputs."""
        row = self._db.execute("SELECT settings, inputs FROM settings ORDER BY id DESC").fetchone()
        return (json.loads(row[0]), json.loads(row[1])) if row else None

    def record_settings(
        self, settings_json: str, inputs: Mapping[str, str], skipped: Mapping[int, str], reward: Scorer | None = None
    ) -> None:
        if self.settings() == (json.loads(settings_json), inputs):
            return
        with self._db:
            self._db.execute("INSERT INTO settings VALUES (NULL, ?, ?)", (settings_json, json.dumps(inputs)))
            self._record_skipped(skipped)
            if reward and reward.version != self.rewards.active():
                self.rewards.record_in_transaction("start", self.last_logged(), reward)
            if not self.last_logged():  # Nothing was trained, so an evaluation may be of another model.
                self._db.execute("DELETE FROM evaluations")

    def _record_skipped(self, skipped: Mapping[int, str]) -> None:
        data = json.loads(self._value("SELECT inputs FROM settings ORDER BY id DESC"))["data"]
        rows = [(data, row, reason) for row, reason in skipped.items()]
        self._db.executemany("INSERT OR REPLACE INTO skipped_rows VALUES (?, ?, ?)", rows)

    def last_logged(self) -> int:
        """Returns the last step whose batch is logged, whether it is committed or not."""
        return self._value("SELECT max(step) FROM steps") or 0

    def last_committed(self) -> int:
        return self._value("SELECT step FROM steps WHERE metrics IS NOT NULL ORDER BY step DESC") or 0

    def inputs_of(self, step: int) -> dict[str, str]:
        """Returns the input fingerprints under which a step was logged."""
        return json.loads(
            self._value("SELECT inputs FROM settings JOIN steps ON id = settings_id WHERE step = ?", step)
        )

    def intent(self, step: int) -> Intent | None:
        row = self._db.execute(
            "SELECT settings, batch_hash, lr, cursor_epoch, cursor_offset, batch_metrics, weights_hash, "
            "coalesce(metrics, '{}') FROM steps JOIN settings ON id = settings_id WHERE step = ?",
            (step,),
        ).fetchone()
        return (
            Intent(step, row[0], row[1], row[2], Cursor(row[3], row[4]), json.loads(row[5]), row[6], json.loads(row[7]))
            if row
            else None
        )

    def rows_of(self, step: int) -> list[int]:
        return json.loads(self._value("SELECT rows FROM steps WHERE step = ?", step) or "[]")

    def record_intent(
        self,
        step: int,
        batch_hash: str,
        lr: float,
        cursor: Cursor,
        rows: list[int],
        skipped: Mapping[int, str],
        batch_metrics: Metrics,
    ) -> Intent:
        if not step - 1 == self.last_logged() == self.last_committed():
            raise RuntimeError(f"Step {step} cannot be logged after step {self.last_logged()}.")
        texts = map(json.dumps, (rows, list(skipped), batch_metrics))
        with self._db:
            self._db.execute(
                "INSERT INTO steps VALUES (?, (SELECT max(id) FROM settings), ?, ?, ?, ?, ?, ?, ?, NULL, NULL)",
                (step, batch_hash, lr, cursor.epoch, cursor.offset, *texts),
            )
            self._record_skipped(skipped)
        intent = self.intent(step)
        assert intent
        return intent

    def commit(self, step: int, weights_hash: str, metrics: Metrics, numerics: str = "") -> None:
        fault_point("committing", step=step)
        query = "UPDATE steps SET weights_hash = ?, metrics = ? WHERE step = ? AND metrics IS NULL"
        with self._db:
            if not self._db.execute(query, (weights_hash, json.dumps(metrics, allow_nan=False), step)).rowcount:
                raise RuntimeError(f"Step {step} has no open intent.")
            if numerics != self._committed_numerics and numerics != self.numerics_of(step):
                self._db.execute("INSERT INTO events VALUES (NULL, 'numerics', ?, ?)", (step, numerics))
        self._committed_numerics = numerics

    def numerics_of(self, step: int) -> str:
        """Returns the `numerics` of the learner's reply when a step was first run."""
        return (
            self._value("SELECT detail FROM events WHERE kind = 'numerics' AND step <= ? ORDER BY id DESC", step) or ""
        )

    def was_replayed_differently(self, first: int, last: int) -> bool:
        """Returns whether a replay of any of these steps has given other weights than its first run."""
        query = "SELECT count(*) FROM events WHERE kind = 'weights' AND step BETWEEN max(1, ?) AND ?"
        return bool(self._value(query, first, last))

    def record_replayed_hash(self, step: int, weights_hash: str) -> None:
        """Replaces a step's weights hash with its replay's.

        The old hash stays on record, since samples may have come from those weights.
        """
        with self._db:
            old = "INSERT INTO events SELECT NULL, 'weights', step, weights_hash FROM steps WHERE step = ?"
            self._db.execute(old, (step,))
            self._db.execute("UPDATE steps SET weights_hash = ? WHERE step = ?", (weights_hash, step))

    def record_event(self, kind: str, step: int, detail: str) -> None:
        self._write("INSERT INTO events VALUES (NULL, ?, ?, ?)", kind, step, detail)

    def last_event(self, kind: str) -> str:
        """The detail of the newest event of a kind. Empty if there is none."""
        return self._value("SELECT detail FROM events WHERE kind = ? ORDER BY id DESC", kind) or ""

    def record_load(self, incarnation: str, step: int, weights_hash: str) -> None:
        if not step:
            self.record_event("weights", 0, weights_hash)
        self.record_event("loaded", step, incarnation)

    def incarnation(self) -> str:
        """Returns the id of the learner's last load. No other load's weights are known to follow from this ledger."""
        return self.last_event("loaded")

    def step_metrics(self) -> Iterator[Metrics]:
        query = "SELECT metrics FROM steps WHERE metrics IS NOT NULL ORDER BY step"
        return (json.loads(text) for (text,) in self._db.execute(query))

    def last_metrics(self) -> Metrics:
        """Returns the metrics of the last committed step, or {} if there is none."""
        return json.loads(self._value("SELECT metrics FROM steps WHERE step = ?", self.last_committed()) or "{}")

    def checkpoints(self) -> list[int]:
        return [step for (step,) in self._db.execute("SELECT step FROM checkpoints ORDER BY step")]

    def keep_checkpoints(self, steps: Iterable[int]) -> None:
        """Replaces the list of checkpoints, in one transaction."""
        with self._db:
            self._db.execute("DELETE FROM checkpoints")
            self._db.executemany("INSERT OR IGNORE INTO checkpoints VALUES (?)", [(step,) for step in steps])

    def evaluations(self) -> list[Metrics]:
        return [json.loads(text) for (text,) in self._db.execute("SELECT metrics FROM evaluations ORDER BY step")]

    def record_evaluation(self, step: int, metrics: Metrics) -> None:
        self._write("INSERT OR REPLACE INTO evaluations VALUES (?, ?)", step, json.dumps(metrics, allow_nan=False))

    def last_export(self) -> int | None:
        return self._value("SELECT max(step) FROM exports")

    def record_export(self, step: int) -> None:
        self._write("INSERT OR REPLACE INTO exports VALUES (?)", step)
