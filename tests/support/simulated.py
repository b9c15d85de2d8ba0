"""A job's real loop, recovery, replica pool and watchdog, on engines that only take time. Run it in virtual time."""

import asyncio
import contextlib
import hashlib
import random
import time
from collections import Counter, deque
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from unittest import mock

from prometheus_client import CollectorRegistry

from oarlock.data.order import Cursor
from oarlock.orchestrator.jobs.checkpoints import Checkpoints
from oarlock.orchestrator.jobs.loop import StepLoop
from oarlock.orchestrator.jobs.recovery import Recovery
from oarlock.orchestrator.monitoring.activity import Activity
from oarlock.orchestrator.monitoring.metrics import JobMetrics
from oarlock.orchestrator.sources.base import Batch, BatchSource
from oarlock.orchestrator.workers import learner, pool, replicas
from oarlock.orchestrator.workers.registry import Registry
from oarlock.orchestrator.workers.verification import Verifications
from oarlock.records.run_folder import RunFolder
from oarlock.state.batch_log import Sample
from oarlock.state.store import RunStore
from oarlock.tools.audit.run import audit
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import OutOfMemoryError, RefusedError, UnavailableError
from oarlock_common.formats import checkpoints
from oarlock_common.serving import rpc
from oarlock_common.tasks import all_of, first_of, in_background
from oarlock_learner.service import watchdog
from oarlock_protos.v1 import learner_pb2, rollout_pb2
from oarlock_protos.v1.common_pb2 import Job, WeightsManifest, WeightsVersion
from oarlock_protos.v1.orchestrator_pb2 import ServiceInfo
from oarlock_protos.v1.reward_pb2 import Scorer

MINUTE = 60
TICK_S = 10  # In place of the orchestrator's own, at which an hour would be 36,000 turns of the loop.


class SimulatedRemote:
    """Calls a simulated service's methods as `Remote` calls a real one's."""

    def __init__(self, name, service):
        self.name, self.job_id, self.service = name, "job", service
        self.info, self.note, self.error = ServiceInfo(id=name), "", None
        self.leaving, self.lost = asyncio.Event(), asyncio.Event()

    @property
    def is_staying(self):
        return not (self.leaving.is_set() or self.lost.is_set())

    async def call(self, method, request, timeout_s):
        async def until_lost():
            await self.lost.wait()
            raise UnavailableError(str(self.error))

        return await first_of(until_lost(), rpc.call(getattr(self.service, method)(request), self.name, timeout_s))

    def lose(self, error):
        if not self.lost.is_set():
            self.error = error
            self.lost.set()


class SimulatedRegistry(Registry):
    def __init__(self, **services):
        super().__init__(None, 30, clock=time.monotonic)
        self.services, self.held = services, {}  # By name, such as "learner" or "rollout_1".

    def _free(self, role):
        return [name for name in self.services if name.startswith(role) and name not in self.held]

    def shortfall(self, job_id, role):
        return len(self._free(role))

    def take(self, job_id, role, devices=1):
        for name in self._free(role):
            self.held[name] = SimulatedRemote(name, self.services[name])
            return self.held[name]
        return None

    async def give_back(self, remote, backoff_s=0):
        del self.held[remote.name]

    def warn(self):
        """Every service gets SIGTERM."""
        for name, remote in self.held.items():
            remote.leaving.set()
            del self.services[name]


class SimulatedLearner:
    """A step is passes of a minute. As in the real service, a step or a save outlasts its caller, and is shared."""

    def __init__(self, step_minutes=70, save_minutes=2, load_minutes=1, rounding=""):
        self.step_minutes, self.save_minutes, self.load_minutes = step_minutes, save_minutes, load_minutes
        self.rounding = rounding  # Another gives other weights from the same steps, as a GPU may.
        self.begun, self.saved, self.loads = [], [], []
        self.faults = {}  # By step, once each: "hang" or "crash", half way through it.
        self.fits = lambda settings, task: True
        self.hung_at, self._passes = None, 0

    async def _work(self, minutes, fault=None):
        for minute in range(minutes):
            if fault and minute == minutes // 2:
                if fault == "crash":
                    raise UnavailableError("rank 1 exited with status 1.")
                self.hung_at = time.monotonic()
                await asyncio.Event().wait()
            await asyncio.sleep(MINUTE)
            self._passes += 1

    async def _guarded(self, task, minutes, fault=None):
        async def read(request):
            return learner_pb2.ProgressReply(done={"rank": self._passes})

        if not self.fits(self.loads[-1], task):
            raise OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        await watchdog.guard(self._work(minutes, fault), read, self.loads[-1].timeouts.progress_s, task)

    def _once(self, key, work):
        async def in_turn():
            async with self._busy:
                return await work()

        if key not in self._tasks:
            self._tasks[key] = in_background(in_turn())
        return asyncio.shield(self._tasks[key])

    def _weights(self):
        return WeightsManifest(version=WeightsVersion(step=self.step, hash=self.hash))

    async def Load(self, request):
        self.loads.append(JobSettings.model_validate_json(request.job.settings_json))
        self._request, self._tasks, self._busy = request, {}, asyncio.Lock()
        self.step, self.hash = request.checkpoint_step, "start"
        if request.checkpoint_dir:
            checkpoints.verify(Path(request.checkpoint_dir), self.loads[-1].learner)
            self.hash = Path(request.checkpoint_dir, "weights").read_text()
        await self._guarded("loading", self.load_minutes)
        return learner_pb2.LoadLearnerReply(weights=self._weights(), incarnation=request.incarnation)

    async def Step(self, chunks):
        header = next(chunks).header

        async def train():
            assert header.step == self.step + 1
            tokens = JobSettings.model_validate_json(header.settings_json).learner.micro_batch_tokens
            self.begun.append(header.step)
            self.micro_batch_tokens = tokens
            await self._guarded(f"step {header.step}", self.step_minutes, self.faults.pop(header.step, None))
            self.step = header.step
            self.hash = hashlib.sha256((self.hash + header.batch_hash + self.rounding).encode()).hexdigest()
            metrics = {"loss": 0, "updates": 1, "skipped_updates": 0, "micro_batch_tokens": tokens}
            return learner_pb2.StepReply(metrics={**metrics, **self.more_metrics}, weights=self._weights())

        return await self._once(("step", header.step), train)

    more_metrics = MappingProxyType({})

    async def Save(self, request):
        async def save():
            if request.step != self.step:
                raise RefusedError(f"It holds the weights of step {self.step}, not {request.step}.")
            await self.Export(request)
            checkpoints.seal(Path(request.folder), self.step, self.hash, self._request)
            self.saved.append(self.step)

        return await self._once(("save", request.step), save)

    async def Export(self, request):
        await self._guarded("saving", self.save_minutes)
        Path(request.folder).mkdir(parents=True)
        Path(request.folder, "weights").write_text(self.hash)


class SimulatedReplica:
    """It runs `max_sequences` at once, first come first served, and shares `tokens_a_second` among them."""

    def __init__(self, tokens_a_second=8000, max_sequences=256, cache_tokens=0, lengths=lambda rng: 8000):
        self.tokens_a_second, self.max_sequences, self.cache_tokens = tokens_a_second, max_sequences, cache_tokens
        self.lengths = lengths
        self.loads = self.groups = self.most_groups = 0
        self.counts = Counter()  # Of groups "begun" and "done", and of "ticks" and those in which it was "full".
        self._sequences, self._engine = deque(), None

    async def Load(self, request):
        self.loads += 1
        return rollout_pb2.LoadRolloutReply(max_sequences=self.max_sequences, cache_tokens=self.cache_tokens)

    async def Sleep(self, request):
        return rollout_pb2.SleepReply()

    async def _run(self):
        while self._sequences:
            await asyncio.sleep(TICK_S)
            self._sequences = deque(each for each in self._sequences if not each.ended.done())
            running = list(self._sequences)[: self.max_sequences]
            self.counts.update(ticks=1, full=len(running) == self.max_sequences)
            for sequence in running:
                # One sequence alone is only so much quicker than one of a full batch.
                sequence.left -= TICK_S * self.tokens_a_second / max(len(running), self.max_sequences / 8)
                if sequence.left <= 0:
                    sequence.ended.set_result(None)

    async def Generate(self, request):
        lengths = [self.lengths(random.Random(seed)) for seed in request.seeds]
        sequences = [SimpleNamespace(left=length, ended=asyncio.Future()) for length in lengths]
        self._sequences += sequences
        if not self._engine or self._engine.done():
            self._engine = in_background(self._run())
        self.counts["begun"] += 1
        self.groups += 1
        self.most_groups = max(self.most_groups, self.groups)
        try:
            await asyncio.gather(*(sequence.ended for sequence in sequences))
        finally:
            self.groups -= 1
        self.counts["done"] += 1
        completions = [SimpleNamespace(token_ids=range(length)) for length in lengths]
        return SimpleNamespace(completions=completions, verifications=[])


class _WeightSyncer:
    def __init__(self, *arguments, **options):
        pass

    async def sync(self, weights, tree):
        await asyncio.sleep(MINUTE)
        return 0


class _Source(BatchSource):
    """A step is one row, which has the replicas sample `groups` groups of 16 completions, of up to 8,000 tokens."""

    keeps_tokens = True

    def __init__(self, context, groups):
        super().__init__(context)
        self.groups, self._batches = groups, {}
        verifications = Verifications(context.ledger, context.settings.with_values({"output_dir": context.output}))
        self.replicas = replicas.ReplicaPool(
            context.registry, context.settings, context.activity, context.learner, context.metrics, verifications
        )

    def publish(self, weights, base):
        self.replicas.publish(weights, base)

    def prepare(self, step):
        version = max(0, step - 1 - self._settings.rollout.max_staleness)
        seeds = (range(group * 16, group * 16 + 16) for group in range(self.groups))
        requests = (rollout_pb2.GenerateRequest(seeds=s, max_new_tokens=8000, min_version=version) for s in seeds)
        if step not in self._batches and step <= self._context.last_step:
            self._batches[step] = in_background(all_of(map(self.replicas.generate, requests)))

    async def batch(self, step):
        for each in range(step, step + self._settings.rollout.max_staleness + 1):
            self.prepare(each)
        await asyncio.shield(self._batches[step])
        samples = [Sample(step - 1, 0, 0, [1], [step] * 7999, False)] * 2
        return Batch(samples, [step - 1], {}, Cursor(0, step), {"epoch": 0, "samples": 2, "tokens": 16000})

    async def run(self):
        await (self.replicas.run() if self.groups else super().run())

    async def close(self):
        for task in self._batches.values():
            task.cancel()


def job_settings(**sections):
    """The defaults of a job that trains on 8 ranks, but for `sections`."""
    tree = {"kind": "sft", "model": "/model", "output_dir": "/run", "data": {"train": "/rows", "max_length": 8000}}
    settings = JobSettings.model_validate(tree | {"storage": {"min_free_gb": 0}} | sections)
    resolved = {"learner.ranks": 8, "learner.zero_stage": 2, "learner.dtype": "bf16", "rollout.max_staleness": 0}
    return settings.with_values({name: value for name, value in resolved.items() if name in settings.unset})


class SimulatedJob:
    """One start of a job. Another on the same folder resumes it."""

    def __init__(self, folder, settings, steps, groups=0, **services):
        self.folder, self._settings, self._steps, self._groups = RunFolder(folder), settings, steps, groups
        self.registry, self.stop = SimulatedRegistry(**services), asyncio.Event()

    async def run(self):
        """Returns whether the job finished."""
        self.folder.state.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            for module in (learner, pool, replicas):
                held.enter_context(mock.patch.object(module, "TICK_S", TICK_S))
            held.enter_context(mock.patch.object(replicas, "WeightSyncer", _WeightSyncer))
            store = held.enter_context(contextlib.closing(RunStore(self.folder)))
            self.ledger, settings = store.ledger, self._settings
            store.begin(settings, dict.fromkeys(("data", "order", "eval"), "") | {"rows": "999"}, {}, Scorer())
            context = SimpleNamespace(
                settings=settings,
                last_step=self._steps,
                registry=self.registry,
                ledger=store.ledger,
                output=str(self.folder.root),
                inputs=SimpleNamespace(probe_ids=[1, 2]),
                learner=learner.Learner(self.registry, "job", settings),
                activity=Activity("job", CollectorRegistry()),
                metrics=JobMetrics(CollectorRegistry()),
            )
            source = _Source(context, self._groups)
            saves = Checkpoints(settings, store, context.learner, source.merit)
            loop = StepLoop(context, store, source, saves, mock.Mock())
            job = Job(id="job", settings_json=settings.model_dump_json())
            try:
                return await first_of(Recovery(context, store.ledger, saves, loop, job).run(self.stop), source.run())
            finally:
                self.checkpoints, self.committed = store.ledger.checkpoints(), store.ledger.last_committed()
                await source.close()

    async def pre_empted(self, when, then_s=0, learner_first_s=0):
        """Warns every service and the job, `then_s` after `when()` holds. Returns the seconds that it took to end."""
        running = in_background(self.run())
        while not when():
            assert not running.done(), running.result()
            await asyncio.sleep(1)
        await asyncio.sleep(then_s)
        warned = time.monotonic()
        self.registry.warn()
        await asyncio.sleep(learner_first_s)
        self.stop.set()
        assert await running is False
        return time.monotonic() - warned

    def audit(self):
        return audit(self.folder)
