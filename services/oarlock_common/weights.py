"""The weights' encoding, which the learner and the replicas share.

A version is its tensors' bytes end to end, in the manifest's order. It crosses ZeroMQ as messages of three
frames: the transfer's id, the offset as 8 big-endian bytes, and a bucket of at most BUCKET_BYTES.
"""

from collections.abc import Iterable

import xxhash

from oarlock_protos.v1.common_pb2 import TensorSpec

BUCKET_BYTES = 8 << 20
# ZeroMQ counts messages, not bytes, and by default would queue a thousand buckets on each side.
QUEUED_BUCKETS = 8


def content_hash(tensors: Iterable[TensorSpec], pieces: Iterable[memoryview]) -> str:
    """Identifies weights. It is the same however their bytes are cut into `pieces`."""
    digest = xxhash.xxh3_128()
    for spec in tensors:
        digest.update(f"{spec.name} {spec.dtype} {list(spec.shape)}\n".encode())
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
