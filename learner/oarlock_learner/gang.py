"""The learner's ranks. Each waits for calls on its own socket, so an idle rank sits in no collective."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from oarlock_common import devices
from oarlock_common.engine_process import EngineProcess
from oarlock_common.environment import cpu_engine_environment
from oarlock_common.errors import InputError
from oarlock_common.network import interface_of
from oarlock_common.settings import JobSettings
from oarlock_common.tasks import all_of
from oarlock_learner.members import Member
from oarlock_protos.v1.learner_pb2 import GangPlace, LoadLearnerReply, LoadLearnerRequest
from oarlock_protos.v1.learner_pb2_grpc import LearnerStub
from oarlock_protos.v1.orchestrator_pb2 import Device

Call = Callable[[Any], Awaitable[Any]]  # Starts a call on a rank's stub.


def ranks_by_node(ranks: int, nodes: int, own: Sequence[Device]) -> list[int]:
    """For the nodes that get any. Accelerators fill one node before the next; on CPUs, more nodes are more cores."""
    if own[0].kind == "cpu":
        return [len(range(node, ranks, nodes)) for node in range(min(ranks, nodes))]
    if ranks > nodes * len(own):
        raise InputError(f"learner.ranks is {ranks}, but the learner sees {nodes * len(own)} device(s).")
    return [min(len(own), ranks - first) for first in range(0, ranks, len(own))]


class Gang:
    """This node's ranks, and on a learner's first node also its other nodes."""

    def __init__(self) -> None:
        self._parts: list[EngineProcess | Member] = []
        self.companions: dict[str, Member] = {}  # Those with services of their own. They end with the gang.
        self.busy = asyncio.Lock()  # Held for work in which all ranks take part.
        # On one node the ranks meet through a file, and need no port.
        self._meeting = tempfile.TemporaryDirectory(prefix="oarlock-gang-")

    async def load(
        self, request: LoadLearnerRequest, place: GangPlace, device: str, host: str, members: Sequence[Member] = ()
    ) -> LoadLearnerReply:
        to_replicas = JobSettings.model_validate_json(request.job.settings_json).rollout.weight_transfer == "nccl"
        interface = interface_of(host) if place.store or to_replicas else "lo"
        defaults = {
            "DS_ACCELERATOR": device,
            "GLOO_SOCKET_IFNAME": interface,
            "NCCL_SOCKET_IFNAME": interface,
            "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for torch's large host tensors, which saves most page faults.
            # oneDNN keeps a kernel for each shape, and nearly every pass has a new length.
            **dict.fromkeys(("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "48"),
            "OMP_NUM_THREADS": str(max(1, devices.cpu_cores() // place.ranks)),
            **(cpu_engine_environment() if device == "cpu" else {}),
        }
        for local in range(place.ranks):
            environment = {
                **{name: os.environ.get(name, value) for name, value in defaults.items()},
                "RANK": str(rank := place.first_rank + local),
                "LOCAL_RANK": str(local),
                "WORLD_SIZE": str(place.world_size),
                "LOCAL_SIZE": str(place.ranks),
                "OARLOCK_GANG_STORE": place.store or f"file://{self._meeting.name}/store",
            }
            self._parts.append(
                await EngineProcess.start(f"rank {rank}", "oarlock_learner.rank", LearnerStub, environment)
            )
        self._parts += members
        return await self.all_ranks(lambda stub: stub.Load(request, wait_for_ready=True))

    async def all_ranks(self, call: Call) -> Any:
        """The first rank's reply, once every rank has answered."""
        return (await all_of(part.call(call(part.stub)) for part in self._parts))[0]

    async def first_rank(self, call: Call) -> Any:
        return await self._parts[0].call(call(self._parts[0].stub))

    def _everyone(self) -> list[EngineProcess | Member]:
        return [*self._parts, *self.companions.values()]

    async def watch(self, stall_s: float) -> None:
        await all_of(part.watch(stall_s) for part in self._everyone())

    async def stop(self) -> None:
        await all_of(part.stop() for part in self._everyone())
        self._meeting.cleanup()
