"""The actor that holds one of Oarlock's processes. It ends with that process, so that Ray starts both again."""

import asyncio
import os
import signal
import time
from pathlib import Path
from typing import Any

import ray

from oarlock.launch.slots import SETTLED_S, Slot
from oarlock_common.environment import python_module

_RETRY_S = 3


class Keeper:
    def __init__(self, module: str, argument: str, environment: dict[str, str], log: str) -> None:
        """A restart runs only this. The process finds its node's address in OARLOCK_HOST."""
        self._slot, self._leaving = Slot(Path(log).stem), False
        environment = {**environment, "OARLOCK_HOST": ray.util.get_node_ip_address()}
        self._name = ray.get_runtime_context().current_actor
        # Ray builds an actor with async methods on the event loop that runs them.
        self._keeping = asyncio.ensure_future(self._keep(python_module(module, argument), environment, Path(log)))

    async def _keep(self, command: list[str], environment: dict[str, str], log: Path) -> None:
        try:
            # Ray has given the process its GPUs. It gives it threads by its CPUs, which are only bookkeeping.
            os.environ.pop("OMP_NUM_THREADS", None)
            child = await self._slot.start(command, environment, log)
            await child.wait()
            await child.stop(grace_s=0)
        finally:
            if self._leaving:
                ray.kill(self._name, no_restart=True)
            await asyncio.sleep(_RETRY_S if self._leaving or time.monotonic() - self._slot.started < SETTLED_S else 0)
            os._exit(1)

    async def leave(self, at_once: bool = False) -> None:
        """The process finishes its work, unless `at_once`, and the actor is not started again."""
        self._leaving = True
        while not self._slot.child:
            await asyncio.sleep(0.05)
        self._slot.child.signal(signal.SIGINT if at_once else signal.SIGTERM)

    async def kill(self, pid: int) -> None:
        """For a process that is frozen."""
        if self._slot.child and self._slot.child.pid == pid:
            self._slot.child.signal(signal.SIGKILL)


def start(name: str, module: str, argument: str, environment: dict[str, str], logs: Path, **options: Any) -> Any:
    """It outlives its creator. An actor of that name stays as it is."""
    actor = ray.remote(Keeper).options(name=name, lifetime="detached", max_restarts=-1, get_if_exists=True, **options)
    return actor.remote(module, argument, environment, str(logs / f"{name}.log"))


def running() -> dict[str, Any]:
    """By name, all in this namespace, including those that wait for a place."""
    found = {}
    for name in ray.util.list_named_actors():
        try:
            found[name] = ray.get_actor(name)
        except ValueError:  # It has just left.
            continue
    return found
