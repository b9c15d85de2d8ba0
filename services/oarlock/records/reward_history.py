"""The ledger's record of a run's rewards: their code, every change, and how a shadow compared."""

import contextlib
import json
import sqlite3
from dataclasses import asdict, dataclass
from typing import Any

from oarlock.records.agreement import Agreement
from oarlock.records.run_folder import RunFolder, open_ledger
from oarlock_common.errors import InputError
from oarlock_protos.v1.orchestrator_pb2 import ChangeRewardReply
from oarlock_protos.v1.reward_pb2 import Scorer

SCHEMA = """
CREATE TABLE scorers (version TEXT PRIMARY KEY, scorer BLOB NOT NULL);
-- `action` is "start", "swap", "rollback" or "shadow". `step` is the last that the reward before it scored.
CREATE TABLE reward_changes (
    id INTEGER PRIMARY KEY, step INTEGER NOT NULL, action TEXT NOT NULL, version TEXT NOT NULL
);
CREATE TABLE shadow_steps (step INTEGER PRIMARY KEY, version TEXT NOT NULL, against TEXT NOT NULL, sums TEXT NOT NULL);
"""


@dataclass(frozen=True)
class Change:
    step: int
    action: str
    version: str  # Empty when a shadow is ended.


class RewardHistory:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def changes(self) -> list[Change]:
        return [
            Change(*row) for row in self._db.execute("SELECT step, action, version FROM reward_changes ORDER BY id")
        ]

    def _stack(self) -> list[str]:
        stack: list[str] = []
        for change in self.changes():
            if change.action == "rollback":
                stack.pop()
            elif change.action != "shadow":
                stack = stack if change.step or change.action == "swap" else []
                stack.append(change.version)
        return stack

    def active(self) -> str:
        """Returns the active reward's version, or "" in a run with no reward."""
        return "".join(self._stack()[-1:])

    def previous(self) -> str:
        """Returns the version that a rollback would bring back."""
        if len(stack := self._stack()) < 2:
            raise InputError("There is nothing to roll back: the job has the reward that it began with.")
        return stack[-2]

    def shadow(self) -> str:
        """Returns the shadow reward's version, or "". A shadow ends when it becomes the active reward."""
        shadow = ""
        for change in self.changes():
            shadow = change.version if change.action == "shadow" else "" if change.version == shadow else shadow
        return shadow

    def scorer(self, version: str) -> Scorer:
        return Scorer.FromString(
            self._db.execute("SELECT scorer FROM scorers WHERE version = ?", (version,)).fetchone()[0]
        )

    def record(self, action: str, step: int, scorer: Scorer) -> None:
        with self._db:
            self.record_in_transaction(action, step, scorer)

    def record_in_transaction(self, action: str, step: int, scorer: Scorer) -> None:
        self._db.execute("INSERT OR REPLACE INTO scorers VALUES (?, ?)", (scorer.version, scorer.SerializeToString()))
        self._db.execute("INSERT INTO reward_changes VALUES (NULL, ?, ?, ?)", (step, action, scorer.version))

    def record_shadow(self, step: int, version: str, against: str, agreement: Agreement) -> None:
        with self._db:
            row = (step, version, against, json.dumps(asdict(agreement)))
            self._db.execute("INSERT OR REPLACE INTO shadow_steps VALUES (?, ?, ?, ?)", row)

    def report(self) -> dict[str, Any]:
        """What `oarlock reward status --json` prints. The comparison is of the latest pair of rewards."""
        changes = [{"from_step": c.step + 1, "action": c.action, "version": c.version or None} for c in self.changes()]
        shadow = self.shadow()
        query = "SELECT version, against FROM shadow_steps WHERE ? IN ('', version) ORDER BY step DESC"
        comparison = None
        total = Agreement()
        steps = []
        if pair := self._db.execute(query, (shadow,)).fetchone():
            query = "SELECT step, sums FROM shadow_steps WHERE (version, against) = (?, ?) ORDER BY step"
            for step, sums in self._db.execute(query, pair):
                total.add(Agreement(**json.loads(sums)))
                steps.append(step)
            span = {"steps": len(steps), "first_step": steps[0], "last_step": steps[-1]}
            comparison = {"candidate": pair[0], "against": pair[1], **span, **total.report()}
        return {
            "version": self.active() or None,
            "shadow": shadow or None,
            "changes": changes,
            "comparison": comparison,
        }


def read_report(folder: RunFolder) -> dict[str, Any]:
    with open_ledger(folder) as db:
        return RewardHistory(db).report()


def roll_back_stopped(folder: RunFolder) -> ChangeRewardReply:
    """Rolls back a stopped run's reward. The run may be unable to resume if a swapped-in reward no longer loads."""
    with open_ledger(folder):
        pass
    with contextlib.closing(folder.claim()), contextlib.closing(sqlite3.connect(folder.ledger)) as db:
        history = RewardHistory(db)
        [step] = db.execute("SELECT coalesce(max(step), 0) FROM steps").fetchone()
        reply = ChangeRewardReply(version=history.previous(), previous=history.active(), from_step=step + 1)
        history.record("rollback", step, history.scorer(reply.version))
    return reply
