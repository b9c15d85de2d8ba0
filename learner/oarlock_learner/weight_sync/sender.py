"""Sends a snapshot of the weights to one replica over ZeroMQ."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import zmq
import zmq.asyncio

from oarlock_common.errors import UnavailableError
from oarlock_common.fault_points import fault_point
from oarlock_common.serving import trust
from oarlock_common.weight_sync import patches, weights
from oarlock_common.weight_sync.weight_channel import secure_sender
from oarlock_protos.v1.common_pb2 import TensorSpec


@dataclass(frozen=True)
class HostTensor:
    spec: TensorSpec
    data: memoryview  # Flat bytes.


def hash_tensors(tensors: Sequence[HostTensor]) -> str:
    return weights.content_hash((tensor.spec for tensor in tensors), (tensor.data for tensor in tensors))


def _buckets(tensors: Sequence[HostTensor]) -> Iterator[memoryview]:
    for tensor in tensors:
        for start in range(0, len(tensor.data), weights.BUCKET_BYTES):
            yield tensor.data[start : start + weights.BUCKET_BYTES]


class Patches:
    """The deltas, bucket by bucket, between two versions of the same tensors.

    They are computed on first use, once for all replicas.
    """

    def __init__(self, old: Sequence[HostTensor], new: Sequence[HostTensor]) -> None:
        self._pairs = list(zip(_buckets(old), _buckets(new), strict=True))
        self._made: list[bytes | None] = []
        self._making = asyncio.Lock()

    async def of_bucket(self, index: int) -> bytes | None:
        async with self._making:
            while len(self._made) <= index:
                self._made.append(await asyncio.to_thread(patches.make, *self._pairs[len(self._made)]))
                if len(self._made) == len(self._pairs):
                    self._pairs.clear()  # The next snapshot can then take the old version's memory.
        return self._made[index]


async def send(
    tensors: Sequence[HostTensor], endpoint: str, transfer_id: str, stall_s: float, changes: Patches | None = None
) -> int:
    """Sends the tensors to a replica, as patches if `changes` has them, and returns the number of bytes sent.

    Each transfer has a separate socket, so a slow replica holds up no other.
    """
    socket = zmq.asyncio.Context.instance().socket(zmq.PUSH)
    socket.sndhwm = weights.QUEUED_BUCKETS
    socket.sndtimeo = stall_ms = int(stall_s * 1000)
    offset = sent = linger_ms = 0
    try:
        if credentials := trust.credentials():
            secure_sender(socket, credentials)
        socket.connect(endpoint)
        for index, bucket in enumerate(_buckets(tensors)):
            patch = await changes.of_bucket(index) if changes else None
            body: list[bytes | memoryview] = [patch, len(bucket).to_bytes(8)] if patch else [bucket]
            await socket.send_multipart([transfer_id.encode(), offset.to_bytes(8), *body], copy=False)
            offset = offset + len(bucket)
            sent = sent + sum(map(len, body))
            fault_point("bucket_sent", sent=sent)
        linger_ms = stall_ms  # The last buckets are still queued.
    except zmq.Again:
        raise UnavailableError(f"The weight channel to {endpoint} stalled after {sent} bytes.") from None
    finally:
        socket.close(linger=linger_ms)
    return sent
