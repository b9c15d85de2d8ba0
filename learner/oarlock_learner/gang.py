"""The learner's ranks. Each waits for calls on its own socket, so an idle rank sits in no collective."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable
from typing import Any

from oarlock_common import devices
from oarlock_common.engine_process import EngineProcess
from oarlock_common.environment import cpu_engine_environment
from oarlock_common.tasks import all_of
from oarlock_protos.v1.learner_pb2_grpc import LearnerStub

Call = Callable[[Any], Awaitable[Any]]  # Starts a call on a rank's stub.


class Gang:
    def __init__(self) -> None:
        self._ranks: list[EngineProcess] = []
        self.busy = asyncio.Lock()  # Held for work in which all ranks take part.
        # The ranks meet through a file, since torch's TCP store listens on every interface.
        self._meeting = tempfile.TemporaryDirectory(prefix="oarlock-gang-")

    async def start(self, size: int, device: str) -> None:
        defaults = {
            "DS_ACCELERATOR": device,
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for torch's large host tensors, which saves most page faults.
            "OMP_NUM_THREADS": str(max(1, devices.cpu_cores() // size)),
            **(cpu_engine_environment() if device == "cpu" else {}),
        }
        for rank in range(size):
            environment = {
                **{name: os.environ.get(name, value) for name, value in defaults.items()},
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
                "WORLD_SIZE": str(size),
                "LOCAL_SIZE": str(size),
                "OARLOCK_GANG_STORE": f"file://{self._meeting.name}/store",
            }
            self._ranks.append(
                await EngineProcess.start(f"rank {rank}", "oarlock_learner.rank", LearnerStub, environment)
            )

    async def all_ranks(self, call: Call) -> Any:
        """Rank 0's reply, once every rank has answered."""
        return (await all_of(rank.call(call(rank.stub)) for rank in self._ranks))[0]

    async def first_rank(self, call: Call) -> Any:
        return await self._ranks[0].call(call(self._ranks[0].stub))

    async def watch(self, stall_s: float) -> None:
        await all_of(rank.watch(stall_s) for rank in self._ranks)

    async def stop(self) -> None:
        await all_of(rank.stop() for rank in self._ranks)
        self._meeting.cleanup()
