"""Runs a built-in reward or a custom reward function in a worker process."""

import functools
import json

from oarlock_protos.v1.reward_pb2 import LoadRewardRequest, Part, ScoreReply, ScoreRequest, Verdict
from oarlock_reward import contracts, results, scorers, user_code
from oarlock_reward.samples import Sample, samples_of
from oarlock_reward.workers.handler import Unusable, UserCode, calls_at_once
from oarlock_reward.workers.protocol import Traits

_USUAL_NAMES = ("compute_score", "reward_func")


class RewardFunction(UserCode):
    def __init__(self, job: LoadRewardRequest, part: Part) -> None:
        super().__init__(part.target, job.timeout_s)
        self._options = json.loads(part.options_json or "{}")
        columns = list(job.argument_names)
        self._built_in = scorers.built_in(part.target, self._options, job) if part.kind == "built-in" else None
        if self._built_in:
            self.traits = Traits(description="built in")
            return
        self._function = user_code.load(part, _USUAL_NAMES, "function")
        self._signature = user_code.Signature(self._function)
        name = part.attribute or getattr(self._function, "__name__", "")
        kind = contracts.CONTRACTS[part.contract] if part.contract else contracts.detect(self._signature, name, columns)
        self._contract = kind(self._signature, columns)
        self._contract.check(list(self._options))
        self.traits = Traits(
            description=f"a function under {kind.title} contract",
            whole_groups=kind.whole_groups,
            together=calls_at_once(self._function),
            needs_query=kind.needs_query,
        )

    async def handle(self, request: bytes) -> bytes:
        samples = samples_of(ScoreRequest.FromString(request))
        try:
            verdicts = await self._score(samples)
        except Unusable as error:
            verdicts = [Verdict(error=f"{error}{self._hint(error)}") for _ in samples]
        except Exception as error:
            problem = f"returned something that cannot be read: {user_code.explain(error, self._path)}"
            verdicts = [Verdict(error=problem) for _ in samples]
        return ScoreReply(verdicts=verdicts).SerializeToString()

    def _hint(self, error: Unusable) -> str:
        if not self._built_in and isinstance(self._contract, contracts.Trl) and "string indices" in str(error):
            return ". As in TRL, completions are messages only if the prompts are: make the rows' prompts messages"
        return ""

    async def _score(self, samples: list[Sample]) -> list[Verdict]:
        if self._built_in:
            result = await self.call(functools.partial(self._built_in, samples[0]))
            abstained = Verdict(abstained=True, error="cannot parse the row's answer")
            return [abstained if result is None else results.one_verdict(result)]
        call = self._contract.prepare(samples)
        keywords = {**self._signature.chosen(call.keywords), **self._options}
        return call.read(await self.call(functools.partial(self._function, *call.positional, **keywords), len(samples)))
