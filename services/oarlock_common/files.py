"""File helpers: atomic writes of files and folders, locks and hashes."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import xxhash

from oarlock_common.errors import OarlockError

T = TypeVar("T")

_FILES_AT_ONCE = 16


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_all(path: Path) -> None:
    for each in (*path.rglob("*"), path):
        sync(each)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Writes atomically: yields a temporary path for a file or folder, then fsyncs it and renames it to `target`."""
    aside = target.with_name(f".{target.name}.partial")
    try:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            remove(aside)
            yield aside
            sync_all(aside)
            move_into_place(aside, target)
    finally:
        if aside.exists():
            remove(aside)


def move_into_place(source: Path, target: Path) -> None:
    previous = target.with_name(f".{target.name}.previous")
    if target.is_dir():  # A rename cannot replace a folder that has anything in it.
        remove(previous)
        target.rename(previous)
    source.replace(target)
    sync(target.parent)
    remove(previous)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turns an OSError into an OarlockError that names `target`."""
    try:
        yield
    except OSError as error:
        raise OarlockError(f"Could not write {target}: {error.strerror or error}.") from error


def size_of(path: Path) -> int:
    """Returns the bytes in a file, or in all the files under a folder."""
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())


class Lock:
    """A lock on a file, which the system frees when its process dies. The file has the owner's process id."""

    def __init__(self, path: Path) -> None:
        """Takes the lock. Raises BlockingIOError if it is held."""
        self._descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o644)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.pwrite(self._descriptor, f"{os.getpid():<20}".encode(), 0)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._descriptor)

    @staticmethod
    def owner(path: Path) -> int | None:
        """The holder's process id, or None if it is free."""
        try:
            with path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return int(file.read())
        except (OSError, ValueError):
            pass
        return None


def write_text(target: Path, text: str) -> None:
    with atomic_write(target) as aside:
        aside.write_text(text, encoding="utf-8")


def for_each_file(work: Callable[[Path], T], paths: Iterable[Path]) -> list[T]:
    """Maps `work` over `paths` in threads, keeping the order. Reading, hashing and syncing all release the GIL."""
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        return list(threads.map(work, paths))


def start_file_hash() -> xxhash.xxh3_128:
    return xxhash.xxh3_128()


def hash_file(path: Path) -> str:
    digest = start_file_hash()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
