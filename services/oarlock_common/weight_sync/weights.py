"""The weights' encoding, which the learner and the replicas share.

A version is its tensors' bytes end to end, in the manifest's order. It travels in buckets (see weight_channel.py), each
of which may come as a patch (see patches.py) to the version that the replica has kept.
"""

import asyncio
import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import xxhash

from oarlock_common.process.devices import cpu_cores
from oarlock_common.tasks import to_the_end
from oarlock_protos.v1.common_pb2 import TensorSpec, WeightsManifest

T = TypeVar("T")

PROTOCOL = 1  # See `Transfer` in common.proto.
BUCKET_BYTES = 8 << 20
# ZeroMQ counts messages, not bytes, and by default would queue a thousand buckets on each side of a connection.
QUEUED_BUCKETS = 4
THREADS = min(32, cpu_cores())  # For copying, comparing and encrypting, which all release the GIL.
_HANDLED_S = 0.5  # By then an error has reached the caller.


class Bucket(NamedTuple):
    offset: int
    size: int
    body: bytes | memoryview  # Its bytes, or a patch.
    is_patch: bool = False


def size_of(manifest: WeightsManifest) -> int:
    return sum(spec.size_bytes for spec in manifest.tensors)


def bucket_extents(specs: Iterable[TensorSpec]) -> Iterator[tuple[int, int]]:
    """Yields the offset and the size of each bucket. None spans two tensors."""
    offset = 0
    for spec in specs:
        for start in range(0, spec.size_bytes, BUCKET_BYTES):
            yield offset + start, min(BUCKET_BYTES, spec.size_bytes - start)
        offset += spec.size_bytes


def is_mostly_16_bit(specs: Sequence[TensorSpec]) -> bool:
    """Whether patches can be of use. In fp32 a step changes nearly every value."""
    narrow = sum(spec.size_bytes for spec in specs if spec.dtype in ("bfloat16", "float16"))
    return 2 * narrow > sum(spec.size_bytes for spec in specs)


def start_hash(tensors: Iterable[TensorSpec]) -> xxhash.xxh3_128:
    """Returns the digest of `content_hash`, ready for the tensors' bytes."""
    digest = xxhash.xxh3_128()
    for spec in tensors:
        digest.update(f"{spec.name} {spec.dtype} {list(spec.shape)}\n".encode())
    return digest


def content_hash(tensors: Iterable[TensorSpec], pieces: Iterable[memoryview]) -> str:
    """Returns the hash that identifies a set of weights. It is the same however their bytes are cut into `pieces`."""
    digest = start_hash(tensors)
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


async def in_a_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Runs work on weights' memory. It ends before any cancellation does, so that the memory can then be reused."""
    return await to_the_end(asyncio.get_running_loop().run_in_executor(_threads(), work, *arguments))


@contextlib.contextmanager
def freeing_after_failure() -> Iterator[None]:
    """Collects garbage soon after an error, whose traceback refers to a whole copy of the weights from a cycle."""
    try:
        yield
    except Exception:
        asyncio.get_running_loop().call_later(_HANDLED_S, gc.collect)
        raise


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(2 * THREADS)
