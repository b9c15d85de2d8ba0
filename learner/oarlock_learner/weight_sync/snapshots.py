"""Snapshots of the weights in host memory, which stay unchanged for weight sync while the learner trains on."""

import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from oarlock_common.weight_sync.shared_file import SharedFile
from oarlock_learner.weight_sync.sender import HostTensor, Patches, hash_tensors
from oarlock_protos.v1.common_pb2 import WeightsManifest, WeightsVersion


@dataclass(eq=False)
class Snapshot:
    manifest: WeightsManifest
    tensors: list[HostTensor]
    was_sent: bool = False  # Whether it was sent over ZeroMQ, so a replica may want the next version as patches.
    patches: dict[str, Patches] = field(default_factory=dict)  # By the hash of the version that they start from.


class Snapshots:
    """Takes snapshots of the weights, in shared memory.

    It overwrites a snapshot that is no longer in use, since fresh memory takes several times as long to fill.
    """

    def __init__(self) -> None:
        # Every view of a file, down to a bucket in ZeroMQ's queue, keeps its array alive.
        self._files: dict[SharedFile, weakref.ref[np.ndarray]] = {}
        self._hasher = ThreadPoolExecutor(max_workers=1)

    def take(self, step: int, tensors: Sequence[HostTensor]) -> Snapshot:
        if not tensors:  # Only rank 0 has any.
            return Snapshot(WeightsManifest(version=WeightsVersion(step=step, hash=hash_tensors(tensors))), [])
        hashing = self._hasher.submit(hash_tensors, tensors)
        file = self._locked_file(sum(len(tensor.data) for tensor in tensors))
        whole = np.frombuffer(file.memory, np.uint8)
        copies = []
        start = 0
        self._files[file] = weakref.ref(whole)
        for tensor in tensors:
            part = whole[start : (start := start + len(tensor.data))]
            part[:] = np.frombuffer(tensor.data, np.uint8)
            copies.append(HostTensor(tensor.spec, part.data))
        file.unlock()
        version = WeightsVersion(step=step, hash=hashing.result())
        specs = [tensor.spec for tensor in tensors]
        return Snapshot(WeightsManifest(version=version, tensors=specs, shared=file.address), copies)

    def _locked_file(self, size: int) -> SharedFile:
        unused = [file for file, array in self._files.items() if array() is None]
        for file in unused:
            del self._files[file]
        found = next((file for file in unused if len(file.memory) == size and file.lock()), None)
        return found or SharedFile(size)  # A new file needs no lock: no reader knows of it yet.
