"""What this machine can do at best, in bytes a second, to set a benchmark's stages beside."""

import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_BYTES = 512 << 20
_BLOCK = 8 << 20


def _best(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return _BYTES / min(seconds)


def _random() -> np.ndarray:
    return np.random.default_rng(0).integers(1 << 63, size=_BYTES // 8).view(np.uint8)


def memory_copy() -> float:
    """On one core, into memory that has been used before."""
    source, target = _random(), _random()
    return _best(lambda: np.copyto(target, source))


def fresh_shared_memory() -> float:
    """Filling an anonymous file, for which the kernel must find pages."""
    source = _random()

    def fill() -> None:
        with open(os.memfd_create("limit"), "wb") as file:
            file.write(source.data)

    return _best(fill)


def cipher() -> float:
    """AES-256-GCM, on one core."""
    blocks, target, key = _random().reshape(-1, _BLOCK), bytearray(_BLOCK + 16), AESGCM(os.urandom(32))
    return _best(lambda: [key.encrypt_into(os.urandom(12), block.data, None, target) for block in blocks])


def disk(folder: Path) -> float:
    """Writing a file and syncing it."""
    source = _random()

    def write() -> None:
        with (folder / "limit").open("wb") as file:
            file.write(source.data)
            os.fsync(file.fileno())
        (folder / "limit").unlink()

    return _best(write)


def loopback() -> float:
    """One TCP connection, with a core for each end."""
    source, target = _random(), _random()

    def transfer() -> None:
        sending = threading.Thread(target=sender.sendall, args=[source.data])
        sending.start()
        receiver.recv_into(target.data, _BYTES, socket.MSG_WAITALL)
        sending.join()

    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as receiver,
    ):
        return _best(transfer)
