"""Snapshots of the weights in host memory, which stay unchanged for weight sync while the learner trains on."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from oarlock_common.weight_sync import patches, weights
from oarlock_common.weight_sync.shared_file import SharedFile
from oarlock_learner.weight_sync.host_tensors import HostTensor, WeightStream
from oarlock_protos.v1.common_pb2 import TensorSpec, WeightsManifest, WeightsVersion

_MOST_WAITING_BYTES = 1 << 29  # Of tensors that have been gathered, and are not in the snapshot yet.


@dataclass(eq=False)
class Snapshot:
    manifest: WeightsManifest
    data: memoryview  # While this or any part of it is referred to, its memory is not written over.
    patches: dict[int, bytes] = field(default_factory=dict)  # By the offset of their bucket.
    patch_seconds: float = 0

    @property
    def tensors(self) -> list[HostTensor]:
        ends = np.cumsum([spec.size_bytes for spec in self.manifest.tensors]).tolist()
        pairs = zip(self.manifest.tensors, ends, strict=True)
        return [HostTensor(spec, self.data[end - spec.size_bytes : end]) for spec, end in pairs]

    @property
    def saved_bytes(self) -> int:
        """How much smaller the patches are than their buckets."""
        extents = weights.bucket_extents(self.manifest.tensors)
        return sum(size - len(self.patches[offset]) for offset, size in extents if offset in self.patches)


@dataclass(frozen=True)
class _Last:
    file: SharedFile
    specs: Sequence[TensorSpec]
    hash: str


class Snapshots:
    """Takes snapshots of the weights, in shared memory.

    Each is written over the last, unless that is still in use, and is compared with it on the way. So there is
    usually one copy in host memory, patches included. Gathering, hashing, comparing and copying all overlap.
    """

    def __init__(self, threads: int = weights.THREADS) -> None:
        self._last: _Last | None = None
        self._threads = threads
        self._hasher = ThreadPoolExecutor(1)
        self._copiers = ThreadPoolExecutor(threads)

    def take(self, step: int, stream: WeightStream, with_patches: bool = False) -> Snapshot:
        """Takes a snapshot. It is empty on all ranks but the first."""
        specs = stream.specs
        digest = weights.start_hash(specs)
        last = self._last if self._last and self._last.specs == specs else None
        self._last = None
        file = last.file if last and last.file.lock() else SharedFile(sum(spec.size_bytes for spec in specs))
        snapshot = Snapshot(WeightsManifest(tensors=specs, protocol=weights.PROTOCOL), file.view())
        base = last.file.view() if last and with_patches and weights.is_mostly_16_bit(specs) else None
        waiting: deque[tuple[int, Future[None], Future[float]]] = deque()
        waiting_bytes = 0
        for offset, bucket in _buckets(stream):
            storing = self._copiers.submit(_store, snapshot, base, offset, bucket)
            waiting.append((len(bucket), self._hasher.submit(digest.update, bucket), storing))
            waiting_bytes += len(bucket)
            while waiting_bytes > _MOST_WAITING_BYTES:
                waiting_bytes -= self._finish(snapshot, *waiting.popleft())
        for each in waiting:
            self._finish(snapshot, *each)
        file.unlock()
        snapshot.manifest.MergeFrom(
            WeightsManifest(version=WeightsVersion(step=step, hash=digest.hexdigest()), shared=file.address)
        )
        snapshot.manifest.patched_from = last.hash if last and snapshot.patches else ""
        self._last = _Last(file, specs, digest.hexdigest())
        return snapshot

    def _finish(self, snapshot: Snapshot, size: int, hashing: Future[None], storing: Future[float]) -> int:
        hashing.result()
        snapshot.patch_seconds += storing.result() / self._threads
        return size


def _buckets(stream: WeightStream) -> Iterator[tuple[int, memoryview]]:
    offset = 0
    for spec, data in zip(stream.specs, stream.data, strict=True):
        assert len(data) == spec.size_bytes, spec.name
        for start, size in weights.bucket_extents([spec]):
            yield offset + start, data[start : start + size]
        offset += len(data)


def _store(snapshot: Snapshot, base: memoryview | None, offset: int, bucket: memoryview) -> float:
    """Copies a bucket into the snapshot, and returns the seconds spent on its patch. `base` may be the same memory."""
    started = time.monotonic()
    place = slice(offset, offset + len(bucket))
    if base is not None and (patch := patches.make(base[place], bucket)):
        snapshot.patches[offset] = patch
    seconds = time.monotonic() - started
    np.copyto(np.frombuffer(snapshot.data[place], np.uint8), np.frombuffer(bucket, np.uint8))
    return seconds
