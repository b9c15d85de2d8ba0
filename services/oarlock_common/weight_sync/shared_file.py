"""Shared memory for weights and batches: an anonymous file (memfd) that the same user's local processes can map.

Unlike a file in /dev/shm, it meets no container's limit and cannot be left behind. A reader holds a shared lock on it,
and its owner rewrites it only under an exclusive one.
"""

import contextlib
import fcntl
import functools
import mmap
import os
import uuid
import weakref
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from oarlock_protos.v1.common_pb2 import SharedMemory


class SharedFile:
    def __init__(self, size: int = 0) -> None:
        name = f"oarlock-{uuid.uuid4().hex}"
        self._descriptor = os.memfd_create(name)
        weakref.finalize(self, os.close, self._descriptor)
        os.fchmod(self._descriptor, 0o600)
        os.ftruncate(self._descriptor, size)
        self._views: list[weakref.ref[np.ndarray]] = []
        self.address = SharedMemory(pid=os.getpid(), descriptor=self._descriptor, name=name)

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    @functools.cached_property
    def memory(self) -> mmap.mmap:
        return mmap.mmap(self._descriptor, 0)

    def view(self) -> memoryview:
        """Returns the file's bytes. `lock` fails for as long as any part of them is referred to."""
        array = np.frombuffer(self.memory if self.size else bytearray(), np.uint8)
        self._views = [*(each for each in self._views if each() is not None), weakref.ref(array)]
        return array.data

    def append(self, data: bytes) -> int:
        """Adds bytes at the end, and returns their offset."""
        with open(self._descriptor, "ab", closefd=False) as file:
            file.write(data)
            return file.tell() - len(data)

    @property
    def path(self) -> str:
        return _path(self.address)

    def lock(self) -> bool:
        """Takes the exclusive lock, to rewrite the file. Returns False if this process or another is reading it."""
        return all(each() is None for each in self._views) and _lock(self._descriptor, fcntl.LOCK_EX)

    def unlock(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def reading(address: SharedMemory) -> Iterator[BinaryIO | None]:
    """Yields the shared file under a read lock, or None if it is out of this process's reach or being rewritten."""
    with contextlib.ExitStack() as stack:
        try:
            # On another machine, or in another container, the same numbers may name anything.
            is_ours = os.readlink(_path(address)) == f"/memfd:{address.name} (deleted)"
            file = stack.enter_context(open(_path(address), "rb")) if is_ours else None
        except OSError:
            file = None
        yield file if file and _lock(file.fileno(), fcntl.LOCK_SH) else None


def path_of(file: BinaryIO) -> str:
    """Returns a path by which other local processes can open a file that this one has open."""
    return _path(SharedMemory(pid=os.getpid(), descriptor=file.fileno()))


def _path(address: SharedMemory) -> str:
    return f"/proc/{address.pid}/fd/{address.descriptor}"


def _lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
