"""A service's heavy child. It serves the service's own contract on a private socket, and the parent relays calls."""

import asyncio
import os
import pkgutil
import sys
import uuid
from collections.abc import Awaitable, Mapping
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, Self, TypeVar

from oarlock_common import rpc
from oarlock_common.children import Child
from oarlock_common.environment import python_module
from oarlock_common.errors import UnavailableError
from oarlock_common.tasks import first_of, stop_signal

T = TypeVar("T")

# Names, in the child's environment, a folder that is removed when the child is stopped.
SCRATCH = "OARLOCK_SCRATCH"


class EngineProcess:
    def __init__(self, child: Child, address: str, stub_class: Any, scratch: TemporaryDirectory[str]) -> None:
        self.child, self._scratch = child, scratch
        self._channel = rpc.channel(address)
        self.stub = stub_class(self._channel)

    @classmethod
    async def start(cls, name: str, module: str, stub_class: Any, environment: Mapping[str, str]) -> Self:
        address = f"unix-abstract:oarlock-{uuid.uuid4().hex}"
        scratch = TemporaryDirectory(prefix="oarlock-")
        child = await Child.start(name, python_module(module, address), {**environment, SCRATCH: scratch.name})
        return cls(child, address, stub_class, scratch)

    async def call(self, pending: Awaitable[T]) -> T:
        """Awaits a call on `stub`. If the engine dies, the error says how."""
        try:
            return await first_of(rpc.call(pending), self._died())
        except UnavailableError:
            await first_of(self._died(), asyncio.sleep(1))  # Its socket closes a moment before it can be reaped.
            raise

    async def _died(self) -> NoReturn:
        raise UnavailableError(f"{await self.child.obituary()}.")

    async def stop(self) -> None:
        await self.child.stop()
        await self._channel.close()
        self._scratch.cleanup()


def engine_class(variable: str, default: str) -> Any:
    """The class named `module:Class` by an environment variable, through which tests supply their own engines."""
    return pkgutil.resolve_name(os.environ.get(variable, default))


async def serve_parent(service: str, servicer: object) -> int:
    """The child's side: serves until told to end."""
    stopped = stop_signal()
    server, _ = await rpc.start_server(service, servicer, sys.argv[1])
    await stopped
    await server.stop(None)
    return 0
