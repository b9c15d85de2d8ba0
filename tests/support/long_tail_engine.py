import itertools

from benchmarks.speed.workloads import LONG_TAIL
from oarlock_common.tasks import all_of
from oarlock_protos.v1.rollout_pb2 import GenerateRequest
from oarlock_rollout.vllm_engine import VllmEngine

_LENGTHS = itertools.cycle(LONG_TAIL)


class LongTailVllmEngine(VllmEngine):
    """Real vLLM, whose completions have the lengths of workload D in turn."""

    async def generate(self, request, answers):
        def limited():
            own = GenerateRequest.FromString(request.SerializeToString())
            own.max_new_tokens = next(_LENGTHS)
            return own

        await all_of([self._continue(limited(), answer) for answer in answers])

    def _stream(self, token_ids, name, **sampling):
        return super()._stream(token_ids, name, **sampling | {"ignore_eos": True, "stop_token_ids": []})
