"""The orchestrator's gRPC service, and its process's start-up and shutdown."""

import asyncio
import contextlib
import json
import logging
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError

from oarlock.jobs.scorers import scorer_of
from oarlock.orchestrator.monitoring.job_log import read_page
from oarlock.orchestrator.options import ORCHESTRATOR_LOCK, OrchestratorOptions
from oarlock.orchestrator.scheduler import Scheduler
from oarlock.orchestrator.workers.registry import MAX_SERVICES, TICK_S, Registry
from oarlock.records.reward_history import read_report
from oarlock.records.run_folder import RunFolder
from oarlock.state.job_queue import JobQueue
from oarlock.web import site
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import InputError, OarlockError
from oarlock_common.files import Lock, write_text
from oarlock_common.serving import rpc
from oarlock_common.serving.cluster import ADDRESS_FILE, Announcement, announced
from oarlock_common.serving.service import Service
from oarlock_common.tasks import StopSignals, first_of
from oarlock_protos.v1 import orchestrator_pb2 as pb
from oarlock_protos.v1.orchestrator_pb2_grpc import OrchestratorServicer

log = logging.getLogger(__name__)

TARGETS_FILE = "prometheus-targets.json"


class OrchestratorService(Service, OrchestratorServicer):
    name = "Orchestrator"
    options: OrchestratorOptions

    def __init__(self, options: OrchestratorOptions) -> None:
        super().__init__(options)
        self._home = options.home
        job = options.job
        self._lock = RunFolder(self._home).claim(ORCHESTRATOR_LOCK) if job else _claim_cluster(self._home)
        self._queue = JobQueue(self._home / "state" / "queue.sqlite")
        if job and not options.restarted:
            self._queue.forget()
        self._registry = Registry(self._queue.term, options.lease, self.credentials)
        self._scheduler = Scheduler(self._queue, self._registry, self._home, standing=not job, planned=options.planned)
        self._shutdown = asyncio.Event()
        self._targets = ""
        self.metrics.register(self._scheduler.metrics)
        self.info.state = "ready"
        self.info.term.CopyFrom(self._queue.term)

    @rpc.handler
    async def Register(self, request: pb.RegisterRequest) -> pb.RegisterReply:
        keep = self._registry.renew(request.service)
        return pb.RegisterReply(term=self._queue.term, unload=not keep, lease_s=self._registry.lease_s)

    @rpc.handler
    async def Status(self, request: pb.StatusRequest) -> pb.StatusReply:
        return self._status()

    def _status(self) -> pb.StatusReply:
        jobs = map(self._scheduler.status, self._queue.jobs.values())
        return pb.StatusReply(
            jobs=jobs, services=[self.info, *self._registry.everyone()], replicas=self._queue.replicas
        )

    @rpc.handler
    async def Submit(self, request: pb.SubmitRequest) -> pb.JobStatus:
        if self.options.job:
            raise InputError(
                "This orchestrator runs one job and then ends. Start a standing cluster with `oarlock up`."
            )
        try:
            settings = JobSettings.model_validate_json(request.settings_json)
        except ValidationError as error:
            raise InputError(f"The cluster cannot read the job. Is the client of a later version? {error}") from None
        if not Path(settings.output_dir).is_absolute() or (settings.reward and not request.scorer.parts):
            raise InputError("A submitted job needs an absolute output_dir, and a scorer if it has a reward.")
        if Path(settings.output_dir).resolve() == self._home.resolve():
            raise InputError(f"{self._home} is the cluster's own folder. Choose another output_dir.")
        return self._scheduler.submit(settings, request.scorer, request.allow_changes)

    @rpc.handler
    async def Find(self, request: pb.JobRequest) -> pb.JobStatus:
        return self._scheduler.status(self._scheduler.find(request.job_id, "running"))

    @rpc.handler
    async def Pause(self, request: pb.JobRequest) -> pb.JobStatus:
        return self._scheduler.change(self._scheduler.find(request.job_id, "running", "queued"), "paused")

    @rpc.handler
    async def Resume(self, request: pb.JobRequest) -> pb.JobStatus:
        return self._scheduler.change(self._scheduler.find(request.job_id, "paused"), "queued")

    @rpc.handler
    async def Cancel(self, request: pb.JobRequest) -> pb.JobStatus:
        return self._scheduler.change(self._scheduler.find(request.job_id, "running", "queued", "paused"), "cancelled")

    @rpc.handler
    async def Scale(self, request: pb.ScaleRequest) -> pb.ScaleReply:
        if request.role not in ("rollout", "reward") or not 0 <= request.count < MAX_SERVICES:
            raise InputError(f"The role must be rollout or reward, and the count from 0 to {MAX_SERVICES - 1}.")
        if not self.options.supervised:
            raise InputError(
                "This cluster's services were started by hand, so scale them that way: start more with "
                "`oarlock service`, or send one SIGTERM to drain it."
            )
        self._queue.scale(request.role, request.count)
        return pb.ScaleReply()

    @rpc.handler
    async def ChangeReward(self, request: pb.ChangeRewardRequest) -> pb.ChangeRewardReply:
        if request.action not in ("swap", "rollback", "shadow") or (
            request.action == "swap" and not request.scorer.parts
        ):
            raise InputError("The action must be rollback, shadow, or swap with a scorer.")
        job = self._scheduler.find(request.job_id, "running")
        return await self._scheduler.change_reward(job, request.action, request.scorer)

    @rpc.handler
    async def ReadRewards(self, request: pb.JobRequest) -> pb.ReadRewardsReply:
        folder = RunFolder(Path(self._scheduler.find(request.job_id, "running").settings.output_dir))
        return pb.ReadRewardsReply(report_json=json.dumps(await asyncio.to_thread(read_report, folder)))

    @rpc.handler
    async def ReadLog(self, request: pb.ReadLogRequest) -> pb.ReadLogReply:
        if request.service:
            logs = {path.stem: path for path in (self._home / "logs").glob("*.log")}
            if request.service not in logs:
                raise InputError(f"There is no log of {request.service!r} here. There are: {', '.join(sorted(logs))}.")
            path = logs[request.service]
            status = None
        else:
            job = self._scheduler.find(request.job_id, "running")
            path = RunFolder(Path(job.settings.output_dir)).log("orchestrator")
            status = self._scheduler.status(job)
        text, offset = await asyncio.to_thread(read_page, path, request.offset)
        return pb.ReadLogReply(text=text, next_offset=offset, job=status)

    @rpc.handler
    async def Shutdown(self, request: pb.ShutdownRequest) -> pb.ShutdownReply:
        self._shutdown.set()
        with contextlib.suppress(OarlockError):  # The next start takes its counts from the cluster's file.
            self._queue.forget_counts()
        return pb.ShutdownReply()

    async def serve(self) -> int:
        """Serves until the orchestrator is stopped or its single job is over. Returns the exit status."""
        signals = StopSignals()
        scheduler = self._scheduler
        async with self.listening():
            here = Announcement(self.info.address, self.info.pid, self.metrics_port, tls=bool(self.credentials))
            scheduler.announcement = here
            discovery = site.as_json(lambda query: self.on_loop(self._scrape_targets))
            self.http.routes = {**site.routes(lambda: self.on_loop(self._status)), "/targets": discovery}
            try:
                self._begin(here)
                await first_of(self._until_over(signals), self._keep_house())
            finally:
                await scheduler.close(with_checkpoints=False)
                if (entry := announced(self._home)) and entry.pid == self.info.pid:
                    (self._home / ADDRESS_FILE).unlink()
                (self._home / TARGETS_FILE).unlink(missing_ok=True)
        return self._exit_status(signals)

    def _begin(self, here: Announcement) -> None:
        if not (job := self.options.job):
            here.write(self._home)
            log.info("Orchestrator at %s, metrics at %s", self.info.address, self.info.metrics_url)
            return
        queued = next(iter(self._queue.jobs.values()), None)
        if not queued or queued.state == "done":
            self._scheduler.submit(job, scorer_of(job), self.options.allow_changes)
        elif queued.state == "paused":  # A running job writes the address file itself, once it has the folder's lock.
            here.write(self._home)
        self.info.job = next(iter(self._queue.jobs))

    async def _until_over(self, signals: StopSignals) -> None:
        while not (signals.asked.is_set() or self._shutdown.is_set()):
            if self.options.job and self._scheduler.is_over(self._queue.jobs[self.info.job]):
                return
            await asyncio.sleep(TICK_S / 2)
        if not signals.urgent.is_set():
            await first_of(signals.urgent.wait(), self._scheduler.close(with_checkpoints=True))

    async def _keep_house(self) -> NoReturn:
        while True:
            for _ in range(5):
                self._registry.expire()
                self._scheduler.tick()
                await asyncio.sleep(TICK_S)
            self._write_targets()

    def _exit_status(self, signals: StopSignals) -> int:
        if not self.options.job:
            return 0 if self._shutdown.is_set() else signals.status
        queued = self._queue.jobs[self.info.job]
        if queued.state in ("done", "failed"):
            return queued.exit_status
        log.info("Run the same command to resume.")
        return signals.status or 1

    def _scrape_targets(self) -> list[dict[str, Any]]:
        """Returns the current services as targets for Prometheus's `http_sd_configs` and `file_sd_configs`."""
        return [
            {"targets": [info.metrics_url.split("/")[2]], "labels": {"role": info.role, "service": info.id}}
            for info in (self.info, *self._registry.everyone())
            if info.metrics_url.startswith(("http://", "https://"))
        ]

    def _write_targets(self) -> None:
        if (text := json.dumps(self._scrape_targets(), indent=1)) != self._targets:
            with contextlib.suppress(OarlockError):  # A full disk is for the job to report.
                write_text(self._home / TARGETS_FILE, text)
                self._targets = text


def _claim_cluster(folder: Path) -> Lock:
    try:
        (folder / "state").mkdir(parents=True, exist_ok=True)
        return Lock(folder / "state" / ORCHESTRATOR_LOCK)
    except BlockingIOError:
        owner = Lock.owner(folder / "state" / ORCHESTRATOR_LOCK)
        raise InputError(
            f"An orchestrator already runs in {folder} (process {owner}). Choose another folder."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
