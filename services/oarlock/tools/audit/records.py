"""Loads a run's ledger (its SQLite database) as plain data for the audit."""

import json
import math
import sqlite3
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from oarlock.records.reward_history import Change, RewardHistory
from oarlock_common.errors import OarlockError


class Breach(OarlockError):
    """Raised when a run's records violate a guarantee."""

    def __init__(self, guarantee: str, problem: str) -> None:
        super().__init__(f"{guarantee} is breached: {problem}")


@dataclass(frozen=True)
class Step:
    number: int
    settings: dict[str, Any]
    inputs: dict[str, str]
    batch_hash: str
    lr: float
    cursor: tuple[int, int]  # The epoch, and the rows taken from it, after the step.
    rows: list[int]
    skipped: list[int]
    epoch: int
    weights_hash: str | None
    metrics: dict[str, Any] | None  # None until it is committed.


@dataclass(frozen=True)
class Records:
    steps: list[Step]
    checkpoints: list[int]
    exports: list[int]
    explained: set[tuple[str, int]]  # The data's fingerprint and the row, for each skip that has a reason.
    weights: dict[int, set[str]]  # Every hash that each step's weights have had.
    reward_changes: list[Change]
    verifications: list[tuple[int, dict[str, Any]]]  # The step and the metrics of each weight sync that passed.
    verified: dict[tuple[int, str], set[str]]  # The replicas that passed, by the weights' step and hash.
    verified_from: float  # The first step whose weights need such a record. Early runs kept none.

    @property
    def committed(self) -> list[Step]:
        return [step for step in self.steps if step.metrics is not None]


def read_records(db: sqlite3.Connection) -> Records:
    if (verdict := db.execute("PRAGMA integrity_check").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(verdict)
    setups = {number: (json.loads(a), json.loads(b)) for number, a, b in db.execute("SELECT * FROM settings")}
    steps = []
    for number, setup, batch_hash, lr, epoch, offset, rows, skipped, batch, weights_hash, metrics in db.execute(
        "SELECT * FROM steps ORDER BY step"
    ):
        steps.append(
            Step(
                number=number,
                settings=setups[setup][0],
                inputs=setups[setup][1],
                batch_hash=batch_hash,
                lr=lr,
                cursor=(epoch, offset),
                rows=json.loads(rows),
                skipped=json.loads(skipped),
                epoch=json.loads(batch)["epoch"],
                weights_hash=weights_hash,
                metrics=metrics and json.loads(metrics),
            )
        )
    weights = defaultdict(set, {step.number: {step.weights_hash} for step in steps if step.weights_hash})
    for number, digest in db.execute("SELECT step, detail FROM events WHERE kind = 'weights'"):
        weights[number].add(digest)
    passes = db.execute("SELECT step, detail FROM events WHERE kind = 'verified' ORDER BY id")
    verifications = [(number, json.loads(detail)) for number, detail in passes]
    verified = defaultdict(set)
    for number, detail in verifications:
        verified[number, detail["hash"]].add(detail["replica"])
    [first] = db.execute("SELECT min(step) FROM events WHERE kind = 'verifying'").fetchone()
    return Records(
        steps,
        [number for (number,) in db.execute("SELECT step FROM checkpoints ORDER BY step")],
        [number for (number,) in db.execute("SELECT step FROM exports ORDER BY step")],
        set(db.execute("SELECT data, row FROM skipped_rows WHERE reason != ''")),
        weights,
        [change for change in RewardHistory(db).changes() if change.action != "shadow"],
        verifications,
        verified,
        math.inf if first is None else first,
    )
