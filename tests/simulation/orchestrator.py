"""One term of the orchestrator: the real job and registry, without the job queue or the servers around them."""

import asyncio

from prometheus_client import CollectorRegistry

from oarlock.orchestrator.jobs.job import Job
from oarlock.orchestrator.workers.registry import Registry
from oarlock.state.job_queue import QueuedJob
from oarlock_common.serving import rpc
from oarlock_common.tasks import first_of
from oarlock_protos.v1.orchestrator_pb2 import RegisterReply, Term
from tests.simulation.job import FIRST_REWARD, scorer_named

ADDRESS = "orchestrator:1"
LEASE_S = 10
TICK_S = 0.5  # In place of the orchestrator's own, for fewer turns of the event loop.


class Orchestrator:
    def __init__(self, world, settings, term, process):
        self.process = process
        self._registry = Registry(Term(cluster="simulated", number=term), LEASE_S)
        self._registry.active_jobs = {"job"}
        queued = QueuedJob("job", settings, scorer_named(FIRST_REWARD), allow_changes=False)
        self.job = Job(queued, self._registry, CollectorRegistry(), on_plan=lambda settings: None, planned=True)
        world.network.listen(ADDRESS, process, self)

    @rpc.handler
    async def Register(self, request):
        keep = self._registry.renew(request.service)
        return RegisterReply(term=self._registry.term, unload=not keep, lease_s=LEASE_S)

    async def serve(self):
        """Returns whether the job has finished."""
        return await first_of(self.job.run(), self._expire_leases()) is not None

    async def _expire_leases(self):
        while True:
            self._registry.expire()
            await asyncio.sleep(TICK_S)
