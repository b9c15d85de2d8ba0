from oarlock_rollout.vllm_engine import VllmEngine
from tests.support.fakes import note


class CountedVllmEngine(VllmEngine):
    """Real vLLM, which notes each answer that it begins and each group that it finishes."""

    async def generate(self, request, answers):
        if new := [answer.next_seed for answer in answers if not hasattr(answer, "noted")]:
            note("generate", seeds=new)
        for answer in answers:
            answer.noted = True
        await super().generate(request, answers)
        note("generated", seeds=list(request.seeds))
