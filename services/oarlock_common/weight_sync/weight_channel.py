"""The weight channel's messages, and their encryption and authentication.

A bucket crosses ZeroMQ as three frames: the transfer's id, the offset as 8 big-endian bytes, and its bytes. One that is
a patch has a fourth frame with the bucket's size. In a transfer with a key, the third frame is a random nonce followed
by the AES-256-GCM ciphertext, which also authenticates the other frames. With credentials but no key, the connection
is encrypted by ZeroMQ's CURVE, which is several times slower.
"""

import functools
import hmac
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import zmq
import zmq.asyncio
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from zmq.auth.asyncio import AsyncioAuthenticator

from oarlock_common.errors import OarlockError
from oarlock_common.process.devices import cpu_cores
from oarlock_common.serving.trust import Credentials
from oarlock_common.weight_sync.weights import Bucket
from oarlock_protos.v1.common_pb2 import Transfer

# Connections of one transfer. Each has one of ZeroMQ's I/O threads, which moves 1 to 3 GB a second.
STREAMS = max(1, min(8, cpu_cores() // 4))
_DOMAIN = "oarlock"
_USER = "oarlock"
_NONCE_BYTES = 12
_TAG_BYTES = 16


@functools.cache
def senders_context() -> zmq.asyncio.Context:
    return zmq.asyncio.Context(io_threads=2 * STREAMS)


def frames_of(bucket: Bucket, transfer: Transfer) -> list[Any]:
    head = [transfer.id.encode(), bucket.offset.to_bytes(8)]
    tail = [bucket.size.to_bytes(8)] if bucket.is_patch else []
    if not transfer.key:
        return [*head, bucket.body, *tail]
    sealed = np.empty(_NONCE_BYTES + len(bucket.body) + _TAG_BYTES, np.uint8).data
    sealed[:_NONCE_BYTES] = nonce = os.urandom(_NONCE_BYTES)
    AESGCM(transfer.key).encrypt_into(nonce, bucket.body, b"".join(head + tail), sealed[_NONCE_BYTES:])
    return [*head, sealed, *tail]


def extent_of(frames: Sequence[memoryview], key: bytes) -> tuple[int, int]:
    """Returns the offset and the size of a message's bucket."""
    return int.from_bytes(frames[1]), int.from_bytes(frames[3]) if frames[3:] else body_size(frames, key)


def body_size(frames: Sequence[memoryview], key: bytes) -> int:
    return max(0, len(frames[2]) - (_NONCE_BYTES + _TAG_BYTES if key else 0))


def read_body(frames: Sequence[memoryview], key: bytes, target: memoryview) -> None:
    """Puts a message's bucket or patch in `target`, which has its `body_size`."""
    body = frames[2]
    if not key:
        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(body, np.uint8))  # This releases the GIL.
        return
    try:
        others = b"".join([*frames[:2], *frames[3:]])
        AESGCM(key).decrypt_into(body[:_NONCE_BYTES], body[_NONCE_BYTES:], others, target)
    except (InvalidTag, ValueError):
        raise OarlockError("The weights arrived damaged: a bucket was not encrypted with the transfer's key.") from None


class _OnlyKey:
    def __init__(self, public: bytes) -> None:
        self._public = public

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public


def secure_receiver(socket: zmq.Socket, credentials: Credentials) -> AsyncioAuthenticator:
    """Makes `socket` a CURVE server that admits only the services' key. The caller must keep the result alive.

    CURVE alone would admit anyone who knows the public key.
    """
    public, secret = credentials.weight_keys()
    authenticator = AsyncioAuthenticator(socket.context)
    authenticator.configure_curve_callback(_DOMAIN, _OnlyKey(public))
    authenticator.configure_plain(_DOMAIN, {_USER: _password(credentials)})
    authenticator.start()
    socket.zap_domain = _DOMAIN.encode()
    socket.curve_publickey = public
    socket.curve_secretkey = secret
    socket.curve_server = True
    return authenticator


def expect_keys(socket: zmq.Socket) -> None:
    """Makes the addresses that a secured socket binds from now on those of transfers that have a key."""
    socket.plain_server = True


def secure_sender(socket: zmq.Socket, credentials: Credentials, has_key: bool = False) -> None:
    if has_key:
        socket.plain_username = _USER.encode()
        socket.plain_password = _password(credentials).encode()
        return
    public, secret = credentials.weight_keys()
    socket.curve_publickey = public
    socket.curve_secretkey = secret
    socket.curve_serverkey = public


def _password(credentials: Credentials) -> str:
    """Returns what admits a connection. It keeps strangers from filling the queue; the key protects the weights."""
    return hmac.new(credentials.weight_keys()[1], b"admission", "sha256").hexdigest()
