"""What the simulated services share. Leases, fencing, loading and draining are the real `WorkerService`'s."""

import asyncio
from types import SimpleNamespace

from oarlock_common.errors import UnavailableError
from oarlock_common.serving import rpc
from oarlock_common.serving.service import ServiceOptions
from oarlock_common.serving.worker import WorkerService
from oarlock_common.tasks import first_of
from tests.simulation.orchestrator import ADDRESS


async def _ignore(healthy):
    pass


class Worker(WorkerService):
    def __init__(self, world, name, process):
        super().__init__(ServiceOptions(id=name, cluster=ADDRESS))
        self.world, self.process, self.note = world, process, world.history.note
        self.server = SimpleNamespace(report_health=_ignore)
        self.info.address = f"{process.name}:1"
        self.info.devices.add(id=name, kind="cpu")
        self.sigterm = asyncio.Event()
        self.engine = None  # All that it holds for the job.
        world.network.listen(self.info.address, process, self)

    async def serve(self):
        await first_of(self._drain(self.sigterm), self._keep_lease())
        await self._sign_off()
        self.process.kill()

    async def start_engine(self, job, **state):
        self.engine = engine = SimpleNamespace(job=job, **state)
        await self.work(engine, 0.5)
        return engine

    def engine_for(self, job_id):
        self.require_job(job_id)
        if (term := int(rpc.caller.get()["oarlock-term"].rpartition("/")[2])) != getattr(self.engine, "term", 0):
            self.engine.term = term
            self.note("serves", term=term)
        return self.engine

    async def work(self, engine, up_to_s):
        """Takes a random time, and fails if the engine has ended by then."""
        await asyncio.sleep(self.world.rng.uniform(0, up_to_s))
        if engine is not self.engine:
            raise UnavailableError("The engine has exited.")

    async def release(self):
        self.engine = None
        self.world.shared_memory.pop(self.process, None)

    @rpc.handler
    async def Check(self, request):
        """The health check with which the orchestrator pings a connection."""
        return request
