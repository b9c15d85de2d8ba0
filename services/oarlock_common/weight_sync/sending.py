"""Sends a version's buckets to one replica over ZeroMQ, from the learner or from a replica that relays them."""

import asyncio
from collections.abc import AsyncIterator

import zmq
import zmq.asyncio

from oarlock_common.errors import UnavailableError
from oarlock_common.fault_points import fault_point
from oarlock_common.serving import trust
from oarlock_common.tasks import all_of
from oarlock_common.weight_sync import weight_channel, weights
from oarlock_common.weight_sync.weights import Bucket
from oarlock_protos.v1.common_pb2 import Transfer


async def send_buckets(buckets: AsyncIterator[Bucket], transfer: Transfer, stall_s: float) -> int:
    """Sends the buckets, and returns the number of bytes that they took.

    Each transfer has its own sockets, so a slow replica holds up no other.
    """
    stall_ms = int(stall_s * 1000)
    taking = asyncio.Lock()
    sent = 0

    async def stream(socket: zmq.asyncio.Socket) -> None:
        nonlocal sent
        while True:
            async with taking:
                bucket = await anext(buckets, None)
            if bucket is None:
                return
            if transfer.key:
                frames = await weights.in_a_thread(weight_channel.frames_of, bucket, transfer)
            else:
                frames = weight_channel.frames_of(bucket, transfer)
            await socket.send_multipart(frames, copy=False)
            sent += len(bucket.body)
            fault_point("bucket_sent", sent=sent)

    count = weight_channel.STREAMS if transfer.protocol else 1
    sockets = [weight_channel.senders_context().socket(zmq.PUSH) for _ in range(count)]
    linger_ms = 0
    try:
        for socket in sockets:
            socket.sndhwm = weights.QUEUED_BUCKETS
            socket.sndtimeo = stall_ms
            if credentials := trust.credentials():
                weight_channel.secure_sender(socket, credentials, has_key=bool(transfer.key))
            socket.connect(transfer.endpoint)
        with weights.freeing_after_failure():
            await all_of(map(stream, sockets))
        linger_ms = stall_ms  # The last buckets are still queued.
    except zmq.Again:
        raise UnavailableError(f"The weight channel to {transfer.endpoint} stalled after {sent} bytes.") from None
    finally:
        for socket in sockets:
            socket.close(linger=linger_ms)
    return sent
