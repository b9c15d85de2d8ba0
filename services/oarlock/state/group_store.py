"""An on-disk cache of completions and scores that are in no logged batch yet, so a restart does not redo them."""

import asyncio
import sqlite3
from pathlib import Path
from typing import Any

import xxhash

from oarlock_common.files import remove
from oarlock_common.tasks import to_the_end

FORMAT = 1
_PRUNED_AT_ONCE = 32
FEW_BYTES = 16_384  # So many are handled sooner than a thread would take them.


class GroupStore:
    """The cache, in SQLite. An entry is keyed by all its inputs, so one made under other settings is never hit."""

    def __init__(self, path: Path) -> None:
        self._in_use = asyncio.Lock()
        try:
            self._open(path)
        except sqlite3.DatabaseError:  # Whatever it held can be made again.
            self._db.close()
            for suffix in ("", "-wal", "-shm"):
                remove(path.with_name(path.name + suffix))
            self._open(path)

    def _open(self, path: Path) -> None:
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        if self._db.execute("PRAGMA user_version").fetchone()[0] not in (0, FORMAT):
            raise sqlite3.DatabaseError("unknown format")
        # No sync for each group: an entry survives the death of the process, if not always that of the machine.
        self._db.executescript(
            f"PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            f"PRAGMA secure_delete = OFF;"  # Some builds would write zeros over all that is pruned.
            f"CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, step INTEGER, source TEXT, value BLOB);"
            f"PRAGMA user_version = {FORMAT}; SELECT sum(length(value)) FROM entries;"
        )

    async def _query(self, query: str, *arguments: Any, is_large: bool) -> Any:
        """Returns a statement's first row. One that moves many bytes runs on a thread, as it may wait for the disk."""

        def run() -> Any:
            return next(iter(self._db.execute(query, arguments).fetchall()), None)

        async with self._in_use:
            return await to_the_end(asyncio.to_thread(run)) if is_large else run()

    async def size_of(self, key: bytes) -> int | None:
        """Returns the bytes in an entry's value, or None if there is no such entry."""
        found = await self._query("SELECT length(value) FROM entries WHERE key = ?", key, is_large=False)
        return found and found[0]

    async def get(self, key: bytes) -> tuple[str, bytes] | None:
        """Returns an entry's source (such as the replica that sampled it) and value, or None."""
        if (size := await self.size_of(key)) is None:
            return None
        return await self._query("SELECT source, value FROM entries WHERE key = ?", key, is_large=size > FEW_BYTES)

    async def put(self, key: bytes, step: int, source: str, value: bytes) -> None:
        query = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)"
        await self._query(query, key, step, source, value, is_large=len(value) > FEW_BYTES)

    async def prune(self, through_step: int) -> None:
        """Removes the entries that no later step needs, a few at a time, so that new ones can be stored meanwhile."""
        some = f"SELECT rowid FROM entries WHERE step <= ? LIMIT {_PRUNED_AT_ONCE}"
        size = f"SELECT sum(length(value)) FROM entries WHERE rowid IN ({some})"
        while (found := (await self._query(size, through_step, is_large=False))[0]) is not None:
            await self._query(f"DELETE FROM entries WHERE rowid IN ({some})", through_step, is_large=found > FEW_BYTES)
            await asyncio.sleep(0)

    def close(self) -> None:
        self._db.close()


def key_of(*parts: object) -> bytes:
    return xxhash.xxh3_128_digest(repr(parts).encode(errors="backslashreplace"))
