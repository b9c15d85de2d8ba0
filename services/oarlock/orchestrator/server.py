"""The Orchestrator contract, and the life of the orchestrator's process."""

import json
import logging
from pathlib import Path

from oarlock.orchestrator.job import Job
from oarlock.orchestrator.registry import Registry
from oarlock.run_folder import RunFolder
from oarlock_common import cluster, rpc
from oarlock_common.files import write_text
from oarlock_common.service import LOG_FORMAT, Service, ServiceOptions
from oarlock_common.settings import JobSettings
from oarlock_common.tasks import first_of, stop_signal
from oarlock_protos.v1 import orchestrator_pb2 as pb
from oarlock_protos.v1.orchestrator_pb2_grpc import OrchestratorServicer

log = logging.getLogger(__name__)


class OrchestratorService(Service, OrchestratorServicer):
    name = "Orchestrator"

    def __init__(self, options: ServiceOptions) -> None:
        super().__init__(options)
        self._registry = Registry()
        self._job: Job | None = None

    @rpc.handler
    async def Register(self, request: pb.RegisterRequest) -> pb.RegisterReply:
        if self._registry.renew(request.service):
            self._write_targets()
        return pb.RegisterReply()

    @rpc.handler
    async def Status(self, request: pb.StatusRequest) -> pb.StatusReply:
        jobs = [self._job.activity.status()] if self._job else []
        return pb.StatusReply(jobs=jobs, services=[self.info, *self._registry.everyone()])

    async def serve(self, settings: JobSettings | None, allow_changes: bool) -> int:
        """Runs the job and returns. With none, keeps the registry until stopped."""
        stopped = stop_signal()
        async with self.listening():
            if settings is None:
                log.info("Orchestrator at %s, metrics at %s", self.info.address, self.info.metrics_url)
                await stopped
                return 0
            folder = RunFolder(Path(settings.output_dir))
            folder.claim()
            _also_log_to(folder.log("orchestrator"))
            self._job = job = Job(settings, folder, self._registry, self.metrics)
            self.info.job, self.info.state = job.activity.job_id, "ready"
            try:
                self._write_targets()
                cluster.announce(folder.root, self.info.address, self.info.pid)
                status = await first_of(job.run(allow_changes), stopped)
            finally:
                (folder.root / cluster.ADDRESS_FILE).unlink(missing_ok=True)
                folder.prometheus_targets.unlink(missing_ok=True)
            if status:
                log.info("Stopped after step %d. Run the same command to resume.", job.activity.step)
            return status or 0

    def _write_targets(self) -> None:
        """A file for Prometheus's `file_sd_configs`, since the ports change from run to run."""
        if self._job:
            targets = [
                {"targets": [info.metrics_url.split("/")[2]], "labels": {"role": info.role, "service": info.id}}
                for info in (self.info, *self._registry.everyone())
                if info.metrics_url.startswith("http://")
            ]
            write_text(self._job.folder.prometheus_targets, json.dumps(targets, indent=1))


def _also_log_to(path: Path) -> None:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    logging.getLogger().addHandler(handler)
