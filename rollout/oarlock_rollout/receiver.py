"""Stages weights from ZeroMQ in host memory, and checks them before the engine sees any."""

import asyncio
import contextlib
import mmap
import os
import time
from collections.abc import AsyncIterator

import zmq
import zmq.asyncio

from oarlock_common import trust, weights
from oarlock_common.errors import OarlockError, UnavailableError
from oarlock_common.service import public_name
from oarlock_common.weight_channel import secure_receiver
from oarlock_protos.v1.common_pb2 import WeightsManifest


class WeightReceiver:
    def __init__(self, host: str, stall_s: float) -> None:
        self._stall_s = stall_s
        self._socket = zmq.asyncio.Context.instance().socket(zmq.PULL)
        self._socket.rcvhwm = weights.QUEUED_BUCKETS
        self._socket.maxmsgsize = weights.BUCKET_BYTES + 1024  # Encryption adds a few bytes.
        if credentials := trust.credentials():
            self._authenticator = secure_receiver(self._socket, credentials)
        self._socket.linger = 0
        self._socket.bind(f"tcp://{host}:*")
        port = self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        self.endpoint = f"tcp://{public_name(host)}:{port}"

    @contextlib.asynccontextmanager
    async def staged(self, transfer_id: str, manifest: WeightsManifest) -> AsyncIterator[str]:
        """Yields the path of a file that holds the whole version, and that other processes here can map.

        It is an anonymous file: unlike one in /dev/shm, it meets no container's limit and cannot be left behind.
        """
        with open(os.memfd_create("oarlock-weights"), "r+b") as file:
            size = sum(spec.size_bytes for spec in manifest.tensors)
            while file.tell() < size:
                file.write(await self._next_bucket(transfer_id, file.tell(), size))
            file.flush()
            found = await asyncio.to_thread(_hash, file.fileno(), manifest)
            if found != manifest.version.hash:
                raise OarlockError(f"The weights arrived damaged: their hash is {found}, not {manifest.version.hash}.")
            yield f"/proc/{os.getpid()}/fd/{file.fileno()}"

    async def _next_bucket(self, transfer_id: str, offset: int, size: int) -> memoryview:
        deadline = time.monotonic() + self._stall_s
        while True:
            if not await self._socket.poll(max(0, int((deadline - time.monotonic()) * 1000))):
                raise UnavailableError(f"The weight channel stalled after {offset} of {size} bytes.")
            try:
                frames = await self._socket.recv_multipart(zmq.DONTWAIT, copy=False)
            except zmq.Again:  # A peer that comes or goes can make the socket look readable.
                continue
            if len(frames) != 3 or frames[0].bytes != transfer_id.encode():
                continue  # Left over from a transfer that failed.
            if (position := int.from_bytes(frames[1].bytes)) != offset:
                raise OarlockError(f"The weights arrived out of order: byte {position} came in place of {offset}.")
            return frames[2].buffer


def _hash(descriptor: int, manifest: WeightsManifest) -> str:
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as memory, memoryview(memory) as view:
        return weights.content_hash(manifest.tensors, [view])
