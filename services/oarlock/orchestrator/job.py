"""Sets a job up, runs it through the step loop, and lets its services go."""

import asyncio
import contextlib
import logging
import sqlite3

from prometheus_client import CollectorRegistry

from oarlock.data.order import Cursor, DataOrder
from oarlock.orchestrator import defaults
from oarlock.orchestrator.activity import Activity
from oarlock.orchestrator.checkpoints import Checkpoints
from oarlock.orchestrator.grpo import GrpoSource
from oarlock.orchestrator.inputs import read_inputs
from oarlock.orchestrator.learner import Learner
from oarlock.orchestrator.loop import StepLoop
from oarlock.orchestrator.metrics import JobMetrics
from oarlock.orchestrator.progress import Progress, describe_evaluation
from oarlock.orchestrator.registry import Registry
from oarlock.orchestrator.resume import check_resume, resume_cursor
from oarlock.orchestrator.source import BatchSource, Context, Services
from oarlock.orchestrator.store import RunStore
from oarlock.orchestrator.supervised import SupervisedSource
from oarlock.orchestrator.trackers import Trackers
from oarlock.run_folder import RunFolder
from oarlock_common.errors import InputError, OarlockError
from oarlock_common.settings import JobSettings
from oarlock_common.tasks import all_of, first_of
from oarlock_protos.v1 import common_pb2
from oarlock_protos.v1.learner_pb2 import LoadLearnerReply

log = logging.getLogger(__name__)

SOURCES: dict[str, type[GrpoSource | SupervisedSource]] = {
    "grpo": GrpoSource,
    "sft": SupervisedSource,
    "pretrain": SupervisedSource,
}


class Job:
    def __init__(
        self, settings: JobSettings, folder: RunFolder, registry: Registry, metrics: CollectorRegistry
    ) -> None:
        self.folder = folder
        self.activity = Activity(folder.root.name, metrics)
        self._given, self._registry, self._metrics = settings, registry, JobMetrics(metrics)

    async def run(self, allow_changes: bool) -> int:
        """Prints the results, and returns the exit status of success."""
        try:
            self._store = RunStore(self.folder)
            self.activity.step = self._store.ledger.last_committed()
            await first_of(self._run(allow_changes), self.activity.report_long_waits())
        except sqlite3.Error as error:
            raise OarlockError(f"The ledger {self.folder.ledger} cannot be used: {error}.") from error
        except InputError:
            raise
        except OarlockError as error:
            raise OarlockError(f"{error}\nThe services' logs are in {self.folder.log('').parent}.") from error
        evaluations = self._store.comparable_evaluations()
        for evaluation in evaluations[:1] + evaluations[1:][-1:]:
            print(describe_evaluation(evaluation))
        if self.activity.step:
            print(f"model after step {self.activity.step}: {self.folder.model}")
        return 0

    async def _run(self, allow_changes: bool) -> None:
        context = await self._plan(allow_changes)
        source = SOURCES[context.settings.kind](context)
        try:
            with self.activity.phase("check", "the last checks before the model loads"):
                await source.check()
            self._store.begin(context.settings, context.inputs.fingerprints, context.inputs.train.dropped)
            if self._is_complete(context):
                log.info("The run is complete. To go on, raise train.steps or train.epochs.")
            else:
                await self._train(context, source)
        finally:
            await all_of([source.close(), context.learner.unload()])

    async def _plan(self, allow_changes: bool) -> Context:
        ledger = self._store.ledger
        with self.activity.phase("inputs", "the model's files and the data"):
            inputs = await asyncio.to_thread(read_inputs, self._given, ledger.started)
        services = await self._find_services()
        settings = defaults.for_devices(inputs.settings, services["learner"][0], services["rollout"])
        check_resume(ledger, settings, inputs.fingerprints, allow_changes)
        order = DataOrder(len(inputs.train), settings.train.batch_size, settings.data.shuffle, settings.seed)
        cursor = resume_cursor(ledger, inputs.fingerprints)
        last_step = self._last_step(order, cursor)
        learner = Learner(services["learner"][0], self.activity.job_id, settings)
        return Context(settings, inputs, services, learner, self.activity, self._metrics, order, cursor, last_step)

    async def _find_services(self) -> Services:
        found = {}
        for role, count in self._given.services_needed().items():
            with self.activity.phase("register", f"{count} {role} service(s) to register"):
                found[role] = await self._registry.wait_for(role, count, self._given.timeouts.register_s)
        return found

    def _last_step(self, order: DataOrder, cursor: Cursor) -> int:
        train, logged = self._given.train, self._store.ledger.last_logged()
        limits = [] if train.steps is None else [train.steps]
        if train.epochs or not limits:
            limits.append(logged + order.steps_until(train.epochs or 1, cursor))
        if min(limits) < logged:
            raise InputError(
                f"train.steps is {train.steps}, but the run in {self.folder.root} has reached step {logged}. "
                "Raise it, or choose another output_dir."
            )
        return min(limits)

    def _is_complete(self, context: Context) -> bool:
        exported = self._store.ledger.last_export() == context.last_step and self.folder.model.is_dir()
        return exported and (not context.inputs.held_out or self._store.is_evaluated(context.last_step))

    async def _train(self, context: Context, source: BatchSource) -> None:
        settings, activity, store = context.settings, self.activity, self._store
        if context.last_step > activity.step:
            log.info("%s", source.describe_step())
            log.info("Steps %d to %d%s", activity.step + 1, context.last_step, _mode(settings))
        checkpoints = Checkpoints(settings.checkpoint, store, context.learner, source.goal)
        with contextlib.closing(Trackers(settings, self.folder, store.ledger)) as trackers:
            with activity.phase("load", "the engines to load the model"):
                loaded = await self._load_engines(context, source, checkpoints)
            activity.state = "running"
            progress = Progress(activity.step, context.last_step, source.goal[0], self._metrics, trackers)
            with progress.shown():
                await first_of(StepLoop(context, store, source, checkpoints, progress).run(loaded), source.run())
        activity.state = "done"

    async def _load_engines(self, context: Context, source: BatchSource, checkpoints: Checkpoints) -> LoadLearnerReply:
        inputs, learner = context.inputs, context.learner
        job = common_pb2.Job(
            id=learner.job_id,
            settings_json=context.settings.model_dump_json(),
            model_dir=str(inputs.model.path),
            model_fingerprint=inputs.fingerprints["model"],
            stop_token_ids=inputs.tokens.stop_ids,
        )
        if context.services["learner"][0].devices[0].kind == "cpu":
            log.info("No GPU is visible to torch, so training runs on the CPU.")
        if defaults.share_an_accelerator([*context.services["learner"], *context.services["rollout"]]):
            await source.load(job)
            reply = await checkpoints.load_newest(job, inputs.probe_ids)
        else:
            loading = asyncio.ensure_future(checkpoints.load_newest(job, inputs.probe_ids))
            await all_of([loading, source.load(job)])
            reply = loading.result()
        log.info("%s: %s", learner.name, reply.description)
        return reply


def _mode(settings: JobSettings) -> str:
    if not settings.samples_answers:
        return ""
    staleness = settings.rollout.max_staleness
    return f", overlapped, with max_staleness {staleness}" if staleness else ", on-policy"
