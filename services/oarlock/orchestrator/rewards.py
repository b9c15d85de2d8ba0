"""The services that run the job's reward."""

import asyncio
from collections import Counter
from collections.abc import Collection, Sequence

from oarlock.orchestrator.activity import Activity
from oarlock.orchestrator.pool import Pool
from oarlock.orchestrator.registry import TICK_S, Registry
from oarlock.orchestrator.remote import Remote
from oarlock_common.errors import OarlockError
from oarlock_common.settings import JobSettings
from oarlock_protos.v1 import reward_pb2 as pb


class RewardPool(Pool):
    role = "reward"

    def __init__(
        self, registry: Registry, settings: JobSettings, activity: Activity, scorer: pb.Scorer, names: Collection[str]
    ) -> None:
        """`names` are those of the arguments that samples have."""
        super().__init__(registry, settings, activity)
        assert settings.reward
        self.version, self._reward = scorer.version, settings.reward
        self.loaded = asyncio.Event()  # Some service has accepted the scorer.
        self._load = pb.LoadRewardRequest(
            job_id=activity.job_id,
            scorer=scorer,
            argument_names=sorted(names),
            workers=self._reward.workers,
            timeout_s=self._reward.timeout_s,
        )
        # A turn for each worker, so that a call never queues for long at a service and its deadline can be tight.
        self._turns: asyncio.Queue[Remote] = asyncio.Queue()
        self._scoring: Counter[Remote] = Counter()

    async def employ(self, remote: Remote) -> None:
        await remote.call("Load", self._load, self._settings.timeouts.load_s)
        self.prove(remote)
        self.loaded.set()
        for _ in range(self._reward.workers):
            self._turns.put_nowait(remote)
        await remote.leaving.wait()
        while self._scoring[remote]:
            await asyncio.sleep(TICK_S)

    async def score(self, arguments_json: str, completions: Sequence[str]) -> list[pb.Verdict]:
        """If service after service fails on them, the samples have no verdict."""
        samples = [pb.ScoreSample(completion=text, arguments_json=arguments_json) for text in completions]
        for _ in range(self._settings.recovery.attempts):
            while (remote := await self._turns.get()).lost.is_set() or remote.leaving.is_set():
                pass
            self._scoring[remote] += 1
            try:
                return await self._score_on(remote, samples)
            except OarlockError as error:
                remote.lose(error)
            finally:
                self._scoring -= Counter([remote])
                self._turns.put_nowait(remote)
        return [pb.Verdict(error=str(remote.error)) for _ in samples]

    async def _score_on(self, remote: Remote, samples: list[pb.ScoreSample]) -> list[pb.Verdict]:
        # Every sample may time out, and its worker may then have to be started again.
        timeout_s = (len(samples) + 1) * self._reward.timeout_s + self._settings.timeouts.load_s
        reply = await remote.call("Score", pb.ScoreRequest(job_id=remote.job_id, samples=samples), timeout_s)
        if len(reply.verdicts) != len(samples) or reply.version != self.version:
            raise OarlockError(
                f"{remote.name} gave {len(reply.verdicts)} verdicts of {reply.version}, "
                f"when asked for {len(samples)} of {self.version}."
            )
        return list(reply.verdicts)
