"""An on-disk cache of completions and scores that are in no logged batch yet, so a restart does not redo them."""

import sqlite3
from pathlib import Path

import xxhash

from oarlock_common.files import remove

FORMAT = 1
_PRUNED_AT_ONCE = 32


class GroupStore:
    """The cache, in SQLite. An entry is keyed by all its inputs, so one made under other settings is never hit."""

    def __init__(self, path: Path) -> None:
        try:
            self._open(path)
        except sqlite3.DatabaseError:  # Whatever it held can be made again.
            self._db.close()
            for suffix in ("", "-wal", "-shm"):
                remove(path.with_name(path.name + suffix))
            self._open(path)

    def _open(self, path: Path) -> None:
        self._db = sqlite3.connect(path, isolation_level=None)
        if self._db.execute("PRAGMA user_version").fetchone()[0] not in (0, FORMAT):
            raise sqlite3.DatabaseError("unknown format")
        # No sync for each group: an entry survives the death of the process, if not always that of the machine.
        self._db.executescript(
            f"PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            f"CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, step INTEGER, source TEXT, value BLOB);"
            f"PRAGMA user_version = {FORMAT}; SELECT sum(length(value)) FROM entries;"
        )

    def get(self, key: bytes) -> tuple[str, bytes] | None:
        """Returns an entry's source (such as the replica that sampled it) and value, or None."""
        return self._db.execute("SELECT source, value FROM entries WHERE key = ?", (key,)).fetchone()

    def put(self, key: bytes, step: int, source: str, value: bytes) -> None:
        self._db.execute("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", (key, step, source, value))

    def prune_some(self, through_step: int) -> bool:
        """Removes a few of the entries that no later step needs, so as to be quick. Returns whether more may remain."""
        some = f"SELECT rowid FROM entries WHERE step <= ? LIMIT {_PRUNED_AT_ONCE}"
        return (
            self._db.execute(f"DELETE FROM entries WHERE rowid IN ({some})", (through_step,)).rowcount
            == _PRUNED_AT_ONCE
        )

    def close(self) -> None:
        self._db.close()


def key_of(*parts: object) -> bytes:
    return xxhash.xxh3_128_digest(repr(parts).encode(errors="backslashreplace"))
