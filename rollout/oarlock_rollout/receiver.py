"""The receiving side of weight sync: stages weights in host memory, and checks their hash before they are loaded."""

import asyncio
import contextlib
import mmap
import time
from collections.abc import AsyncIterator
from typing import BinaryIO

import zmq
import zmq.asyncio

from oarlock_common.errors import OarlockError, UnavailableError
from oarlock_common.serving import trust
from oarlock_common.serving.service import public_name
from oarlock_common.tasks import to_the_end
from oarlock_common.weight_sync import patches, shared_file, weights
from oarlock_common.weight_sync.shared_file import SharedFile
from oarlock_common.weight_sync.weight_channel import secure_receiver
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
        self._kept: tuple[str, SharedFile] | None = None  # The last version's hash and bytes, to apply patches to.

    @property
    def kept_hash(self) -> str:
        return self._kept[0] if self._kept else ""

    @contextlib.asynccontextmanager
    async def staged(self, transfer_id: str, manifest: WeightsManifest) -> AsyncIterator[str]:
        """Receives a version over ZeroMQ, and yields the path of a file with it that local processes can map."""
        size = weights.size_of(manifest)
        kept = self._kept
        self._kept = None
        file = kept[1] if kept and len(kept[1].memory) == size else SharedFile(size)
        offset = 0
        while offset < size:
            offset += await _write(await self._next_bucket(transfer_id, offset, size), memoryview(file.memory)[offset:])
        if (found := await asyncio.to_thread(_hash, file.memory, manifest)) != manifest.version.hash:
            raise OarlockError(f"The weights arrived damaged: their hash is {found}, not {manifest.version.hash}.")
        self._kept = (found, file) if weights.suits_patches(manifest) else None
        yield file.path

    async def _next_bucket(self, transfer_id: str, offset: int, size: int) -> list[memoryview]:
        """Returns the next bucket's frames: its bytes, or a patch and the bucket's size."""
        deadline = time.monotonic() + self._stall_s
        while True:
            if not await self._socket.poll(max(0, int((deadline - time.monotonic()) * 1000))):
                raise UnavailableError(f"The weight channel stalled after {offset} of {size} bytes.")
            try:
                frames = await self._socket.recv_multipart(zmq.DONTWAIT, copy=False)
            except zmq.Again:  # A peer that comes or goes can make the socket look readable.
                continue
            if len(frames) not in (3, 4) or frames[0].bytes != transfer_id.encode():
                continue  # Left over from a transfer that failed.
            if (position := int.from_bytes(frames[1].bytes)) != offset:
                raise OarlockError(f"The weights arrived out of order: byte {position} came in place of {offset}.")
            return [frame.buffer for frame in frames[2:]]


async def _write(bucket: list[memoryview], rest: memoryview) -> int:
    """Puts a bucket at the start of `rest`, and returns its size."""
    body, *patched = bucket
    size = int.from_bytes(patched[0]) if patched else len(body)
    if not 0 < size <= len(rest):
        raise OarlockError(f"The weights arrived damaged: a bucket has {size} bytes, and {len(rest)} were left.")
    if patched:
        await to_the_end(asyncio.to_thread(patches.apply, body, rest[:size]))
    else:
        rest[:size] = body
    return size


@contextlib.asynccontextmanager
async def in_learners_memory(manifest: WeightsManifest) -> AsyncIterator[str | None]:
    """Yields the path of the learner's shared-memory snapshot of this version.

    Yields None if the learner is on another machine, or has put another version there.
    """
    with shared_file.reading(manifest.shared) as file:
        if file and await asyncio.to_thread(_hash, _mapped(file), manifest) == manifest.version.hash:
            yield shared_file.path_of(file)
        else:
            yield None


def _mapped(file: BinaryIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _hash(memory: mmap.mmap, manifest: WeightsManifest) -> str:
    return weights.content_hash(manifest.tensors, [memoryview(memory)])
