"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from oarlock_common.errors import OarlockError


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def written_aside(target: Path) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder, then syncs it and renames it to `target`."""
    aside, previous = (target.with_name(f".{target.name}.{suffix}") for suffix in ("partial", "previous"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove(aside)
        yield aside
        for path in (*aside.rglob("*"), aside):
            sync(path)
        if target.is_dir():  # A rename cannot replace a folder that has anything in it.
            remove(previous)
            target.rename(previous)
        aside.replace(target)
        sync(target.parent)
        remove(previous)
    except OSError as error:
        raise OarlockError(f"Could not write {target}: {error.strerror or error}.") from error
    finally:
        if aside.exists():
            remove(aside)


def write_text(target: Path, text: str) -> None:
    with written_aside(target) as aside:
        aside.write_text(text, encoding="utf-8")


def hash_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
