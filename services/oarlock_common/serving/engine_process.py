"""Runs a service's engine in a child process, which serves the same gRPC API on a private socket.

The parent relays calls to it.
"""

import asyncio
import contextlib
import os
import pkgutil
import shutil
import tempfile
from collections.abc import Awaitable, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from grpc_health.v1 import health_pb2, health_pb2_grpc

from oarlock_common.errors import DeadlineError, OarlockError, UnavailableError
from oarlock_common.process.children import Child
from oarlock_common.process.environment import python_module
from oarlock_common.process.imports import large_imports
from oarlock_common.serving import rpc
from oarlock_common.tasks import StopSignals, first_of

T = TypeVar("T")

# This variable gives the child a scratch folder that only this user can enter. It is removed when the child ends.
SCRATCH = "OARLOCK_SCRATCH"
_MAX_SOCKET_FOLDER = 80  # A socket's whole path may have 107 bytes.
_PING_S = 1.0
_DISMISSED = "dismissed"  # A marker file in that folder, which tells the parent's SIGTERM from anyone else's.


class EngineProcess:
    def __init__(self, child: Child, stub_class: Any, scratch: str) -> None:
        self.child = child
        self._scratch = scratch
        self._channel = rpc.channel(_address(scratch))
        self.stub = stub_class(self._channel)
        self._frozen_for = ""

    @classmethod
    async def start(cls, name: str, module: str, stub_class: Any, environment: Mapping[str, str]) -> Self:
        short = len(os.fsencode(tempfile.gettempdir())) < _MAX_SOCKET_FOLDER
        scratch = tempfile.mkdtemp(prefix="oarlock-", dir=None if short else "/tmp")
        child = await Child.start(name, python_module(module), {**environment, SCRATCH: scratch})
        return cls(child, stub_class, scratch)

    async def call(self, pending: Awaitable[T]) -> T:
        """Awaits a call on `stub`. If the engine dies, the error says how."""
        try:
            return await first_of(rpc.call(pending), self._died())
        except DeadlineError:
            raise
        except UnavailableError:
            await first_of(self._died(), asyncio.sleep(1))  # Its socket closes a moment before it can be reaped.
            raise

    async def watch(self, stall_s: float) -> NoReturn:
        """Raises when the loaded engine dies or freezes, whether or not it has work."""
        await first_of(self._died(), self._frozen(stall_s))
        self._frozen_for = f"{self.child.name} has been frozen for {stall_s:g} s (timeouts.stall_s)."
        raise DeadlineError(self._frozen_for)

    async def _died(self) -> NoReturn:
        news = await self.child.exit_reason()
        raise UnavailableError(self._frozen_for or f"{news}.")

    async def _frozen(self, stall_s: float) -> None:
        # Counted in short waits, so that a pause of the whole machine is not taken for the child's.
        health = health_pb2_grpc.HealthStub(self._channel)
        silent_s = 0.0
        while silent_s < stall_s:
            silent_s += 2 * _PING_S
            with contextlib.suppress(OarlockError):
                await rpc.call(health.Check(health_pb2.HealthCheckRequest()), timeout_s=_PING_S)
                silent_s = 0
            await asyncio.sleep(_PING_S)

    async def stop(self) -> None:
        with contextlib.suppress(OSError):
            Path(self._scratch, _DISMISSED).touch()
        await self.child.stop()
        await self._channel.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _address(scratch: str) -> str:
    return f"unix:{scratch}/socket"


def engine_class(variable: str, default: str) -> Any:
    """The class named `module:Class` by an environment variable, through which tests supply their own engines."""
    with large_imports():
        return pkgutil.resolve_name(os.environ.get(variable, default))


async def serve_parent(service: str, servicer: object, outlasts_warnings: bool = False) -> int:
    """Serves the parent's calls, in the child process, until told to stop.

    A scheduler may send its warning SIGTERM to every process. With `outlasts_warnings`, the child then keeps serving
    until its parent dismisses it or dies.
    """
    signals = StopSignals()
    parent = os.getppid()
    server = await rpc.start_server(service, servicer, _address(os.environ[SCRATCH]))
    await signals.wait()
    while outlasts_warnings and not signals.urgent.is_set() and os.getppid() == parent:
        if Path(os.environ[SCRATCH], _DISMISSED).exists():
            break
        await asyncio.sleep(0.05)
    shutil.rmtree(os.environ[SCRATCH], ignore_errors=True)  # The parent may be dead.
    await server.stop()
    return 0
