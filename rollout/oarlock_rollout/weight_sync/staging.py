"""A replica's copy of the weights in host memory: it is filled bucket by bucket, checked, relayed and kept."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from oarlock_common.errors import OarlockError, SupersededError, UnavailableError
from oarlock_common.fault_points import fault_point
from oarlock_common.tasks import Notifier, all_of
from oarlock_common.weight_sync import weights
from oarlock_common.weight_sync.shared_file import SharedFile
from oarlock_common.weight_sync.weights import Bucket
from oarlock_protos.v1.common_pb2 import WeightsManifest, WeightsVersion

# Writes a bucket to its place, which is the first argument, and returns the patch that it came as, if any. The second
# is that place in the kept version, or None. It is called on a thread.
Write = Callable[[memoryview, memoryview | None], bytes | None]

_REMEMBERED_VERSIONS = 8


@dataclass(frozen=True)
class _Kept:
    hash: str
    file: SharedFile


class Staged:
    """One version in shared memory, which may still be arriving."""

    def __init__(self, manifest: WeightsManifest, file: SharedFile, base: _Kept | None) -> None:
        self.version = manifest.version
        self.file = file
        self.is_whole = False
        self._data = file.view()
        self._base_hash = base.hash if base else ""
        self._base = None if not base else self._data if base.file is file else base.file.view()
        self._specs = manifest.tensors
        self._written: list[tuple[int, int, bytes | None]] = []  # Each bucket's offset, size and patch.
        self._has_failed = False
        self._changes = Notifier()

    async def fill(self, buckets: AsyncIterator[tuple[int, int, Write]]) -> None:
        """Writes buckets, each given with its offset and size, on several threads. Raises unless the hash is right."""
        taking = asyncio.Lock()

        async def write_some() -> None:
            while True:
                async with taking:
                    if not (bucket := await anext(buckets, None)):
                        return
                offset, size, write = bucket
                place = self._data[offset : offset + size]
                base = place if self._base is self._data else self._base and self._base[offset : offset + size]
                self._written.append((offset, size, await weights.in_a_thread(write, place, base)))
                self._changes.notify()

        try:
            found, *_ = await all_of([self._hash(), *(write_some() for _ in range(weights.THREADS))])
            if found != self.version.hash:
                raise OarlockError(f"The weights arrived damaged: their hash is {found}, not {self.version.hash}.")
            self.is_whole = True
        finally:
            self._has_failed = not self.is_whole
            self._base = None
            self._changes.notify()

    async def _hash(self) -> str:
        """Returns the hash of the bytes, which it takes in order as soon as they are there."""
        digest = weights.start_hash(self._specs)
        sizes: dict[int, int] = {}
        hashed = seen = total = 0
        while total < len(self._data):
            await self._until(lambda seen=seen: len(self._written) > seen)  # type: ignore[misc]
            for offset, size, _ in self._written[seen:]:
                sizes[offset] = size
                total += size
            seen = len(self._written)
            start = hashed
            while hashed in sizes:
                hashed += sizes.pop(hashed)
            await weights.in_a_thread(digest.update, self._data[start:hashed])
        return digest.hexdigest()

    async def _until(self, condition: Callable[[], bool]) -> None:
        await self._changes.until(lambda: condition() or self._has_failed)
        if not condition():
            raise UnavailableError(f"Its own weight sync of step {self.version.step} has failed.")

    async def whole(self) -> None:
        await self._until(lambda: self.is_whole)

    async def relayed(self, kept_hash: str) -> AsyncIterator[Bucket]:
        """Yields the buckets as they arrive. Patches stay patches for a replica that has kept the same version."""
        count = 0
        while True:
            await self._until(lambda count=count: self.is_whole or len(self._written) > count)  # type: ignore[misc]
            if count == len(self._written):
                return
            offset, size, patch = self._written[count]
            fault_point("bucket_relayed", step=self.version.step)
            count += 1
            if patch and kept_hash == self._base_hash:
                yield Bucket(offset, size, patch, is_patch=True)
            else:
                yield Bucket(offset, size, self._data[offset : offset + size])


class Staging:
    """Holds the newest version that was staged. The next is written over it, unless another replica is reading it."""

    def __init__(self) -> None:
        self._newest: Staged | None = None
        self._kept: _Kept | None = None
        self._past: deque[WeightsVersion] = deque(maxlen=_REMEMBERED_VERSIONS)
        self._begun = Notifier()

    @property
    def kept_hash(self) -> str:
        return self._kept.hash if self._kept else ""

    def path_of(self, manifest: WeightsManifest) -> str | None:
        """Returns the path of the kept copy, if it has these very bytes."""
        return self._kept.file.path if self._kept and self._kept.hash == manifest.version.hash else None

    def forget(self) -> None:
        if self._newest:
            self._past.append(WeightsVersion(step=self._newest.version.step, hash=self._newest.version.hash))
        self._newest = self._kept = None

    async def stage(self, manifest: WeightsManifest, buckets: AsyncIterator[tuple[int, int, Write]]) -> str:
        """Stages a version, and returns the path of a file with it that local processes can map."""
        first = await anext(buckets, None)  # Until something comes, the kept version stays of use.
        size = weights.size_of(manifest)
        base = self._kept if self._kept and self._kept.file.size == size else None
        self.forget()
        file = base.file if base and base.file.lock() else SharedFile(size)
        self._newest = staged = Staged(manifest, file, base)
        self._begun.notify()

        async def all_buckets() -> AsyncIterator[tuple[int, int, Write]]:
            if first:
                yield first
            async for bucket in buckets:
                yield bucket

        try:
            with weights.freeing_after_failure():
                await staged.fill(all_buckets())
        except BaseException:
            self._newest = None
            raise
        file.unlock()
        self._kept = _Kept(manifest.version.hash, file)
        return file.path

    async def holding(self, version: WeightsVersion, patience_s: float | None) -> Staged:
        """Returns a version once it has begun to arrive. Raises SupersededError if another has replaced it."""

        def held() -> Staged | None:
            return self._newest if self._newest and self._newest.version == version else None

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                await self._begun.until(lambda: held() or version in self._past)
        if staged := held():
            return staged
        if version in self._past:
            raise SupersededError(f"It no longer holds the weights of step {version.step}.")
        raise UnavailableError(f"The weights of step {version.step} have not come to it.")
