"""Reads what a run started with that its job file does not say: its stored settings and its Hub revisions.

They are read from a copy of the ledger, so any thread may do it.
"""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from oarlock.hub.revisions import Revisions
from oarlock.records.reward_history import RewardHistory
from oarlock.records.run_folder import RunFolder, open_ledger
from oarlock.state import first_release
from oarlock_common.formats.checkpoints import MANIFEST


def stored_settings(folder: RunFolder) -> dict[str, Any] | None:
    """A run's latest settings as they are stored, or None if it has logged no step."""
    with _ledger_with_steps(folder) as db:
        return _latest(db, "settings") if db else None


def stored_revisions(folder: RunFolder) -> Revisions:
    """Returns the Hub commits that a run has read, or none if it has logged no step."""
    with _ledger_with_steps(folder) as db:
        if not db:
            return Revisions()
        [first] = db.execute("SELECT settings FROM settings JOIN steps ON id = settings_id ORDER BY step").fetchone()
        revisions = Revisions.among(_latest(db, "inputs"), first_release.wrote(json.loads(first)))
        for model in _model_folders(folder, db):
            revisions.note_snapshot(model, replace=False)
        return revisions


def _model_folders(folder: RunFolder, db: sqlite3.Connection) -> Iterator[str]:
    """Yields the folders of the run's models. The first release left no other trace of their Hub commits."""
    settings = _latest(db, "settings")
    yield from (settings[name]["model"] or "" for name in ("reference", "critic"))
    if active := (rewards := RewardHistory(db)).active():
        yield from (part.target for part in rewards.scorer(active).parts)
    for manifest in folder.checkpoints.glob(f"step-*/{MANIFEST}"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            yield json.loads(manifest.read_bytes())["model_dir"]


def _latest(db: sqlite3.Connection, column: str) -> dict[str, Any]:
    return dict(json.loads(db.execute(f"SELECT {column} FROM settings ORDER BY id DESC").fetchone()[0]))


@contextlib.contextmanager
def _ledger_with_steps(folder: RunFolder) -> Iterator[sqlite3.Connection | None]:
    if not folder.ledger.is_file():
        yield None
        return
    with open_ledger(folder) as db:
        has_tables = db.execute("PRAGMA user_version").fetchone()[0]
        yield db if has_tables and db.execute("SELECT 1 FROM steps").fetchone() else None
