"""Sets a job up, runs it through the step loop, and lets its services go."""

import asyncio
import contextlib
import logging
import sqlite3

from prometheus_client import CollectorRegistry

from oarlock.data.order import Cursor, DataOrder
from oarlock.orchestrator import defaults
from oarlock.orchestrator.activity import Activity
from oarlock.orchestrator.groups import GroupMaker
from oarlock.orchestrator.grpo import GrpoSource
from oarlock.orchestrator.inputs import Inputs, describe_step, read_inputs
from oarlock.orchestrator.learner import Learner
from oarlock.orchestrator.loop import StepLoop
from oarlock.orchestrator.metrics import JobMetrics
from oarlock.orchestrator.progress import Progress, describe_evaluation
from oarlock.orchestrator.registry import Registry
from oarlock.orchestrator.replicas import ReplicaPool
from oarlock.orchestrator.resume import check_resume
from oarlock.orchestrator.rewards import RewardPool
from oarlock.orchestrator.store import RunStore
from oarlock.run_folder import RunFolder
from oarlock_common.errors import InputError, OarlockError
from oarlock_common.settings import JobSettings
from oarlock_common.tasks import all_of, first_of
from oarlock_protos.v1 import common_pb2
from oarlock_protos.v1.orchestrator_pb2 import ServiceInfo

log = logging.getLogger(__name__)


class Job:
    def __init__(
        self, settings: JobSettings, folder: RunFolder, registry: Registry, metrics: CollectorRegistry
    ) -> None:
        self.folder = folder
        self.activity = Activity(folder.root.name, metrics)
        self._settings, self._registry, self._metrics = settings, registry, JobMetrics(metrics)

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
        evaluations = self._store.ledger.evaluations()
        for evaluation in evaluations[:1] + evaluations[1:][-1:]:
            print(describe_evaluation(evaluation))
        print(f"model after step {self.activity.step}: {self.folder.model}")
        return 0

    async def _run(self, allow_changes: bool) -> None:
        with self.activity.phase("inputs", "the model's files and the data"):
            inputs = await asyncio.to_thread(read_inputs, self._settings)
        services = await self._find_services()
        settings = self._settings = defaults.for_devices(inputs.settings, services["learner"][0], services["rollout"])

        ledger = self._store.ledger
        check_resume(ledger, settings, inputs.fingerprints, allow_changes)
        order = DataOrder(len(inputs.train), settings.train.batch_size, settings.data.shuffle, settings.seed)
        cursor = ledger.cursor(inputs.train.fingerprint)
        last_step = self._last_step(order, cursor)
        if ledger.last_export() == last_step and self.folder.model.is_dir():
            log.info("The run is complete. To go on, raise train.steps or train.epochs.")
            return
        staleness = settings.rollout.max_staleness
        mode = f"overlapped, with max_staleness {staleness}" if staleness else "on-policy"
        log.info("%s", describe_step(settings, len(inputs.train)))
        log.info("Steps %d to %d on %d rows, %s", self.activity.step + 1, last_step, len(inputs.train), mode)
        await self._train(inputs, services, order, cursor, last_step)

    async def _find_services(self) -> dict[str, list[ServiceInfo]]:
        settings, found = self._settings, {}
        for role, count in {
            "learner": 1,
            "rollout": settings.rollout.replicas,
            "reward": settings.reward.replicas,
        }.items():
            with self.activity.phase("register", f"{count} {role} service(s) to register"):
                found[role] = await self._registry.wait_for(role, count, settings.timeouts.register_s)
        return found

    def _last_step(self, order: DataOrder, cursor: Cursor) -> int:
        train, logged = self._settings.train, self._store.ledger.last_logged()
        limits = [train.steps] if train.steps else []
        if train.epochs or not limits:
            limits.append(logged + order.steps_until(train.epochs or 1, cursor))
        if min(limits) < logged:
            raise InputError(
                f"train.steps is {train.steps}, but the run in {self.folder.root} has reached step {logged}. "
                "Raise it, or choose another output_dir."
            )
        return min(limits)

    async def _train(
        self, inputs: Inputs, services: dict[str, list[ServiceInfo]], order: DataOrder, cursor: Cursor, last_step: int
    ) -> None:
        settings, activity, job_id = self._settings, self.activity, self.activity.job_id
        learner = Learner(services["learner"][0], job_id, settings)
        replicas = ReplicaPool(services["rollout"], learner, settings.timeouts, self._metrics)
        rewards = RewardPool(services["reward"], job_id, settings, inputs.scorer)
        maker = GroupMaker(settings, inputs.tokens, replicas, rewards, activity)
        source = GrpoSource(
            settings, inputs.train, inputs.held_out, order, cursor, last_step, maker, replicas, rewards.version
        )
        progress = Progress(activity.step, last_step, self._metrics)
        loop = StepLoop(settings, last_step, self._store, source, learner, activity, progress)
        try:
            with activity.phase("load_reward", "the reward to load"):  # First: it is quick, and the likeliest to fail.
                await rewards.load(inputs.argument_names)
            self._store.begin(settings, inputs.fingerprints, inputs.train.skipped)
            with activity.phase("load", "the learner and the replicas to load the model"):
                weights = await self._load_engines(inputs, learner, replicas)
            activity.state = "running"
            with progress.shown(), contextlib.closing(source):
                await first_of(loop.run(weights), replicas.keep_current())
            activity.state = "done"
        finally:
            await all_of(service.unload() for service in (learner, *replicas.replicas, *rewards.services))

    async def _load_engines(
        self, inputs: Inputs, learner: Learner, replicas: ReplicaPool
    ) -> common_pb2.WeightsManifest:
        job = common_pb2.Job(
            id=learner.job_id, settings_json=self._settings.model_dump_json(), model_dir=str(inputs.model.path)
        )
        step = max(self._store.ledger.checkpoints(), default=0)
        log.info("Loading %s", f"the checkpoint of step {step}" if step else "the model")
        loading = learner.load(job, inputs.probe_ids, self.folder.checkpoint(step) if step else None, step)
        reply, _ = await all_of([loading, replicas.load(job)])
        assert reply
        log.info("%s: %s", learner.name, reply.description)
        return reply.weights
