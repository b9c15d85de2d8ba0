"""The weights' encoding, which the learner and the replicas share.

A version is its tensors' bytes end to end, in the manifest's order. It crosses ZeroMQ as messages of three
frames: the transfer's id, the offset as 8 big-endian bytes, and a bucket of at most BUCKET_BYTES. A bucket may
come as a patch (see patches.py) to the version that the replica has kept; a fourth frame then has its size.
"""

from collections.abc import Iterable

import xxhash

from oarlock_protos.v1.common_pb2 import TensorSpec, WeightsManifest

BUCKET_BYTES = 8 << 20
# ZeroMQ counts messages, not bytes, and by default would queue a thousand buckets on each side.
QUEUED_BUCKETS = 8


def size_of(manifest: WeightsManifest) -> int:
    return sum(spec.size_bytes for spec in manifest.tensors)


def suits_patches(manifest: WeightsManifest) -> bool:
    """Whether these weights are worth keeping as the base for the next version's patches.

    In fp32, or in a LoRA adapter, a step changes nearly every value.
    """
    narrow = sum(spec.size_bytes for spec in manifest.tensors if spec.dtype in ("bfloat16", "float16"))
    return bool(manifest.probe_token_ids) and not manifest.adapter_config_json and 2 * narrow > size_of(manifest)


def content_hash(tensors: Iterable[TensorSpec], pieces: Iterable[memoryview]) -> str:
    """Returns the hash that identifies a set of weights. It is the same however their bytes are cut into `pieces`."""
    digest = xxhash.xxh3_128()
    for spec in tensors:
        digest.update(f"{spec.name} {spec.dtype} {list(spec.shape)}\n".encode())
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
