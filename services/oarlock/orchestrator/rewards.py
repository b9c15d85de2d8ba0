"""The job's reward, and the services that run it."""

import asyncio
import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path

from oarlock.orchestrator.remote import Remote
from oarlock.text_files import read_bytes
from oarlock_common.errors import InputError, OarlockError
from oarlock_common.settings import JobSettings
from oarlock_common.tasks import all_of
from oarlock_protos.v1 import reward_pb2 as pb
from oarlock_protos.v1.orchestrator_pb2 import ServiceInfo
from oarlock_protos.v1.reward_pb2_grpc import RewardStub


def read_scorer(use: str) -> pb.Scorer:
    """A file is read once, here, and its hash is its version."""
    file, _, function = use.rpartition(":")
    if file.endswith(".py") and function.isidentifier():
        source = read_bytes(Path(file))
        digest = hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:12]
        return pb.Scorer(name=function, source=source, path=file, version=f"{function}@{digest}")
    if not use.isidentifier():
        raise InputError(f"reward.use should be `gsm8k` or file.py:function; got {use!r}.")
    return pb.Scorer(name=use, version=use)


class RewardPool:
    def __init__(self, services: Sequence[ServiceInfo], job_id: str, settings: JobSettings, scorer: pb.Scorer) -> None:
        self.services = [Remote(info, RewardStub, job_id) for info in services]
        self.version = scorer.version
        assert settings.reward
        self._scorer, self._reward, self._load_s = scorer, settings.reward, settings.timeouts.load_s
        # A turn for each worker, so that a call never queues for long at a service and its deadline can be tight.
        self._turns: asyncio.Queue[Remote] = asyncio.Queue()
        for service in self.services * self._reward.workers:
            self._turns.put_nowait(service)

    async def load(self, argument_names: Collection[str]) -> None:
        request = pb.LoadRewardRequest(
            job_id=self.services[0].job_id,
            scorer=self._scorer,
            argument_names=sorted(argument_names),
            workers=self._reward.workers,
            timeout_s=self._reward.timeout_s,
        )
        await all_of(service.call("Load", request, self._load_s) for service in self.services)

    async def score(self, arguments_json: str, completions: Sequence[str]) -> list[pb.Verdict]:
        samples = [pb.ScoreSample(completion=text, arguments_json=arguments_json) for text in completions]
        service = await self._turns.get()
        try:
            # Every sample may time out, and its worker may then have to be started again.
            timeout_s = (len(samples) + 1) * self._reward.timeout_s + self._load_s
            reply = await service.call("Score", pb.ScoreRequest(job_id=service.job_id, samples=samples), timeout_s)
        finally:
            self._turns.put_nowait(service)
        if len(reply.verdicts) != len(samples) or reply.version != self.version:
            raise OarlockError(
                f"{service.name} gave {len(reply.verdicts)} verdicts of {reply.version}, "
                f"when asked for {len(samples)} of {self.version}."
            )
        return list(reply.verdicts)
