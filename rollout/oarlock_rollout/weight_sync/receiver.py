"""The receiving side of the weight channel, and of shared memory."""

import asyncio
import contextlib
import functools
import mmap
import time
import weakref
from collections.abc import AsyncIterator
from typing import Any, BinaryIO

import numpy as np
import zmq
import zmq.asyncio

from oarlock_common.errors import OarlockError, UnavailableError
from oarlock_common.serving import trust
from oarlock_common.serving.service import public_name
from oarlock_common.weight_sync import patches, shared_file, weight_channel, weights
from oarlock_protos.v1.common_pb2 import Transfer, WeightsManifest
from oarlock_rollout.weight_sync.staging import Write


class WeightReceiver:
    def __init__(self, host: str, stall_s: float) -> None:
        self._stall_s = stall_s
        self._socket = zmq.asyncio.Context(io_threads=weight_channel.STREAMS).socket(zmq.PULL)
        self._socket.rcvhwm = weights.QUEUED_BUCKETS
        self._socket.maxmsgsize = weights.BUCKET_BYTES + 1024  # Encryption adds a few bytes.
        self._socket.linger = 0
        credentials = trust.credentials()
        authenticator = credentials and weight_channel.secure_receiver(self._socket, credentials)
        # Collected together with its sockets, a context would wait for them for ever.
        weakref.finalize(self, _close, self._socket, authenticator).atexit = False
        self.endpoint = self._bind(host)
        self.keyed_endpoint = ""
        if credentials:
            weight_channel.expect_keys(self._socket)
            self.keyed_endpoint = self._bind(host)

    def _bind(self, host: str) -> str:
        self._socket.bind(f"tcp://{host}:*")
        return f"tcp://{public_name(host)}:{self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(':')[2]}"

    async def buckets(self, transfer: Transfer, total: int) -> AsyncIterator[tuple[int, int, Write]]:
        """Yields a transfer's buckets as they come, until there are `total` bytes."""
        received = 0
        while received < total:
            frames = await self._next_message(transfer.id, received, total)
            offset, size = weight_channel.extent_of(frames, transfer.key)
            if not transfer.protocol and offset != received:
                raise OarlockError(f"The weights arrived out of order: byte {offset} came in place of {received}.")
            if not 0 < size <= (left := total - offset):
                raise OarlockError(f"The weights arrived damaged: a bucket has {size} bytes, and {left} were left.")
            received += size
            yield offset, size, functools.partial(_write, frames, transfer.key)

    async def _next_message(self, transfer_id: str, received: int, total: int) -> list[memoryview]:
        deadline = time.monotonic() + self._stall_s
        while True:
            if not await self._socket.poll(max(0, int((deadline - time.monotonic()) * 1000))):
                raise UnavailableError(f"The weight channel stalled after {received} of {total} bytes.")
            try:
                frames = await self._socket.recv_multipart(zmq.DONTWAIT, copy=False)
            except zmq.Again:  # A peer that comes or goes can make the socket look readable.
                continue
            if len(frames) in (3, 4) and frames[0].bytes == transfer_id.encode():  # Else left from a failed transfer.
                return [frame.buffer for frame in frames]


def _close(socket: zmq.Socket, authenticator: Any) -> None:
    socket.close()
    if authenticator:
        authenticator.zap_socket.close()


def _write(frames: list[memoryview], key: bytes, place: memoryview, base: memoryview | None) -> bytes | None:
    if not frames[3:]:
        weight_channel.read_body(frames, key, place)
        return None
    patch = bytearray(weight_channel.body_size(frames, key))
    weight_channel.read_body(frames, key, memoryview(patch))
    if base is not None and base is not place:
        np.copyto(np.frombuffer(place, np.uint8), np.frombuffer(base, np.uint8))
    patches.apply(memoryview(patch), place)
    return bytes(patch)


@contextlib.asynccontextmanager
async def in_shared_memory(manifest: WeightsManifest) -> AsyncIterator[str | None]:
    """Yields the path of the copy of this version that the learner, or another replica, has in shared memory.

    Yields None if that process is on another machine, or has put another version there.
    """
    with shared_file.reading(manifest.shared) as file:
        if file and await asyncio.to_thread(_hash, file, manifest) == manifest.version.hash:
            yield shared_file.path_of(file)
        else:
            yield None


def _hash(file: BinaryIO, manifest: WeightsManifest) -> str:
    return weights.content_hash(manifest.tensors, [memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))])
