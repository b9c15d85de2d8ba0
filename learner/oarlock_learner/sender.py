"""Sends a snapshot of the weights to one replica over ZeroMQ."""

from collections.abc import Sequence
from dataclasses import dataclass

import zmq
import zmq.asyncio

from oarlock_common import trust, weights
from oarlock_common.errors import UnavailableError
from oarlock_common.points import reached
from oarlock_common.weight_channel import secure_sender
from oarlock_protos.v1.common_pb2 import TensorSpec


@dataclass(frozen=True)
class HostTensor:
    spec: TensorSpec
    data: memoryview  # Flat bytes.


def hash_tensors(tensors: Sequence[HostTensor]) -> str:
    return weights.content_hash((tensor.spec for tensor in tensors), (tensor.data for tensor in tensors))


async def send(tensors: Sequence[HostTensor], endpoint: str, transfer_id: str, stall_s: float) -> int:
    """Returns the bytes sent. Each transfer has its own socket, so a slow replica holds up no other."""
    socket = zmq.asyncio.Context.instance().socket(zmq.PUSH)
    socket.sndhwm = weights.QUEUED_BUCKETS
    socket.sndtimeo = stall_ms = int(stall_s * 1000)
    sent, linger_ms = 0, 0
    try:
        if credentials := trust.credentials():
            secure_sender(socket, credentials)
        socket.connect(endpoint)
        for tensor in tensors:
            for start in range(0, len(tensor.data), weights.BUCKET_BYTES):
                bucket = tensor.data[start : start + weights.BUCKET_BYTES]
                await socket.send_multipart([transfer_id.encode(), sent.to_bytes(8), bucket], copy=False)
                sent += len(bucket)
                reached("bucket_sent", sent=sent)
        linger_ms = stall_ms  # The last buckets are still queued.
    except zmq.Again:
        raise UnavailableError(f"The weight channel to {endpoint} stalled after {sent} bytes.") from None
    finally:
        socket.close(linger=linger_ms)
    return sent
