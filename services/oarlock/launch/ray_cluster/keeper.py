"""The Ray actor that wraps one Oarlock process. It exits with that process, so that Ray restarts both."""

import asyncio
import os
import signal
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import ray

from oarlock.launch.slots import SETTLED_S, Slot
from oarlock_common.process.environment import python_module

_POLL_S = 0.2
_RETRY_S = 3


class Keeper:
    def __init__(self, module: str, argument: str, environment: dict[str, str], log: str) -> None:
        """Starts the process, which finds its node's address in OARLOCK_HOST. On a restart, Ray runs only this."""
        self._slot = Slot(Path(log).stem)
        self._leave_by = self._frozen = 0  # The signal to stop it with, and the id of a frozen process to kill.
        environment = {**environment, "OARLOCK_HOST": ray.util.get_node_ip_address()}
        self._itself = ray.get_runtime_context().current_actor
        asyncio.set_event_loop_policy(None)  # Ray may have installed uvloop, which cannot start a process in a group.
        keeping = self._keep(python_module(module, argument), environment, Path(log))
        threading.Thread(target=asyncio.run, args=[keeping], daemon=True).start()

    async def _keep(self, command: list[str], environment: dict[str, str], log: Path) -> None:
        try:
            # Keep Ray's choice of GPUs, but not its thread count: that follows the CPUs, which are only bookkeeping.
            if b"\0OMP_NUM_THREADS=" not in b"\0" + Path("/proc/self/environ").read_bytes():  # Else it is the user's.
                os.environ.pop("OMP_NUM_THREADS", None)
            child = await self._slot.start(command, environment, log)
            sent = 0
            while not child.has_ended:
                if (wanted := signal.SIGKILL if self._frozen == child.pid else self._leave_by) != sent:
                    child.signal(sent := wanted)
                await asyncio.sleep(_POLL_S)
            await child.stop(grace_s=0)
        except Exception:
            traceback.print_exc()  # Into Ray's log of this actor.
        if self._leave_by:
            ray.kill(self._itself, no_restart=True)
        settled = self._slot.child and time.monotonic() - self._slot.started > SETTLED_S
        await asyncio.sleep(0 if settled and not self._leave_by else _RETRY_S)
        os._exit(1)

    def leave(self, at_once: bool = False) -> None:
        """Stops the process and the actor for good. The process first finishes its work, unless `at_once`."""
        self._leave_by = signal.SIGINT if at_once else self._leave_by or signal.SIGTERM

    def kill(self, pid: int) -> None:
        """Kills the process, if it is still the frozen one with this `pid`."""
        self._frozen = pid


def start(name: str, module: str, argument: str, environment: dict[str, str], logs: Path, **options: Any) -> Any:
    """Starts a detached Keeper actor, which outlives its creator. An existing actor of that name is left as is."""
    actor = ray.remote(Keeper).options(name=name, lifetime="detached", max_restarts=-1, get_if_exists=True, **options)
    return actor.remote(module, argument, environment, str(logs / f"{name}.log"))


def running() -> dict[str, Any]:
    """Returns the actors in this namespace by name, including those that Ray has yet to schedule."""
    found = {}
    for name in ray.util.list_named_actors():
        try:
            found[name] = ray.get_actor(name)
        except ValueError:  # It has just left.
            continue
    return found
