"""Converted copies of the files that cannot be read in place."""

import fcntl
import logging
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import xxhash

from oarlock.data.readers.base import changed
from oarlock.hubs import cache_folder
from oarlock_common.errors import OarlockError
from oarlock_common.files import hash_file, written_aside

log = logging.getLogger(__name__)

_VERSION = 1  # Raise it when any conversion's output changes.
_SLOW_BYTES = 100 << 20


def converted(source: Path, recipe: str, write: Callable[[BinaryIO], None]) -> Path:
    """What `write` makes of `source`. It is named after the recipe and the source's bytes, so it is never stale."""
    before = source.stat()
    target = cache_folder() / "data" / xxhash.xxh3_128_hexdigest(f"{_VERSION} {recipe} {hash_file(source)}".encode())
    if target.exists():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_name(f".{target.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if target.exists():  # Another job wrote it while this one waited.
                return target
            if before.st_size > _SLOW_BYTES:
                log.info("Converting %s, once, into %s", source, target.parent)
            with written_aside(target) as aside, aside.open("wb") as output:
                write(output)
                after = source.stat()
                if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                    raise changed(str(source))
    except (OSError, OarlockError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        raise OarlockError(
            f"Could not write a converted copy of {source} in {target.parent}: {cause.strerror or cause}. "
            "Set OARLOCK_CACHE to a folder that can be written and has room."
        ) from None
    return target
