"""The Reward contract."""

from prometheus_client import Counter, Gauge, Histogram

from oarlock_common import rpc
from oarlock_common.errors import InputError, RefusedError
from oarlock_common.service import SECONDS_BUCKETS, ServiceOptions
from oarlock_common.tasks import all_of
from oarlock_common.worker import WorkerService
from oarlock_protos.v1 import reward_pb2 as pb
from oarlock_protos.v1.reward_pb2_grpc import RewardServicer
from oarlock_reward.pool import WorkerPool


class RewardService(WorkerService, RewardServicer):
    name = "Reward"

    def __init__(self, options: ServiceOptions) -> None:
        super().__init__(options)
        self._pool: WorkerPool | None = None
        registry = self.metrics
        self._samples = Counter("oarlock_reward_samples", "Samples, by outcome.", ["outcome"], registry=registry)
        self._queue = Gauge("oarlock_reward_queue_depth", "Samples waiting or being scored.", registry=registry)
        self._seconds = Histogram(
            "oarlock_reward_score_seconds", "Time to score a request.", buckets=SECONDS_BUCKETS, registry=registry
        )
        for outcome in ("scored", "no_verdict"):
            self._samples.labels(outcome)

    @rpc.handler
    async def Load(self, request: pb.LoadRewardRequest) -> pb.LoadRewardReply:
        if request.workers < 1 or request.timeout_s <= 0:
            raise InputError("`workers` and `timeout_s` must both be positive.")
        return await self.load(request.job_id, lambda: self._start(request), kept=lambda: None)

    async def _start(self, request: pb.LoadRewardRequest) -> pb.LoadRewardReply:
        self._pool = WorkerPool(request)
        await self._pool.start()
        self.info.version = request.scorer.version
        return pb.LoadRewardReply()

    @rpc.handler
    async def Score(self, request: pb.ScoreRequest) -> pb.ScoreReply:
        self.require_job(request.job_id)
        pool, version = self._pool, self.info.version
        assert pool
        with self._seconds.time():
            verdicts = await all_of(self._score(pool, sample) for sample in request.samples)
        if pool is not self._pool:
            raise RefusedError("The reward was unloaded during the call.")
        return pb.ScoreReply(verdicts=verdicts, version=version)

    async def _score(self, pool: WorkerPool, sample: pb.ScoreSample) -> pb.Verdict:
        with self._queue.track_inprogress():
            verdict = await pool.score(sample)
        self._samples.labels("scored" if verdict.HasField("score") else "no_verdict").inc()
        return verdict

    async def release(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            await pool.stop()
