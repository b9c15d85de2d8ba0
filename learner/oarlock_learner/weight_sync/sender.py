"""Sends a snapshot of the weights to one replica, as patches or whole."""

import time
from collections.abc import AsyncIterator

from oarlock_common.weight_sync import weights
from oarlock_common.weight_sync.sending import send_buckets
from oarlock_common.weight_sync.weights import Bucket
from oarlock_learner.weight_sync.host_tensors import HostTensor, hash_tensors
from oarlock_learner.weight_sync.patch_choice import PatchChoice
from oarlock_learner.weight_sync.snapshots import Snapshot
from oarlock_protos.v1.common_pb2 import Transfer

__all__ = ["HostTensor", "hash_tensors", "send"]  # Custom engines import the first two from here.


async def send(snapshot: Snapshot, transfer: Transfer, stall_s: float, choice: PatchChoice | None = None) -> int:
    """Sends the snapshot, and returns the number of bytes sent. `choice` is told how fast whole buckets went."""
    has_base = transfer.protocol and transfer.kept_hash == snapshot.manifest.patched_from
    patches = snapshot.patches if has_base else {}
    step = snapshot.manifest.version.step
    timed = choice.bytes_to_time(step, len(snapshot.data), bool(patches)) if choice else 0

    async def buckets() -> AsyncIterator[Bucket]:
        started = time.monotonic()
        for offset, size in weights.bucket_extents(snapshot.manifest.tensors):
            if offset >= timed and offset in patches:
                yield Bucket(offset, size, patches[offset], is_patch=True)
                continue
            yield Bucket(offset, size, snapshot.data[offset : offset + size])
            if choice and offset < timed <= offset + size:
                choice.note_link(step, offset + size, time.monotonic() - started)

    return await send_buckets(buckets(), transfer, stall_s)
