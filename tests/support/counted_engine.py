from oarlock_rollout.vllm_engine import VllmEngine
from tests.support.fakes import note


class CountedVllmEngine(VllmEngine):
    """Real vLLM, which notes each answer that it begins and each group that it finishes."""

    async def generate(self, request, answers):
        if new := [answer.next_seed for answer in answers if not hasattr(answer, "noted")]:
            note("generate", seeds=new)
        for answer in answers:
            answer.noted = True
        try:
            await super().generate(request, answers)
        finally:  # New weights may cancel the call just after its last token.
            if all(answer.finished for answer in answers):
                note("generated", seeds=list(request.seeds))
