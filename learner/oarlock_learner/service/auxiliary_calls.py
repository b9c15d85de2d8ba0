"""Runs the learner's calls on its rank group and on any auxiliary model (critic, reference) with a separate service.

Those services are part of one learner: they load, step and save with it, and if any fails, the learner fails.
"""

from collections.abc import Awaitable
from typing import Any

from oarlock_common.config.auxiliary_models import is_frozen
from oarlock_common.config.settings import JobSettings
from oarlock_common.tasks import all_of
from oarlock_learner.service.rank_group import Call, RankGroup
from oarlock_protos.v1 import learner_pb2 as pb


async def load(
    rank_group: RankGroup, request: pb.LoadLearnerRequest, own: Awaitable[pb.LoadLearnerReply]
) -> pb.LoadLearnerReply:
    def for_auxiliary(name: str) -> pb.LoadLearnerRequest:
        named = pb.LoadLearnerRequest(companion=name)
        named.MergeFrom(request)
        return named

    others = (member.call(member.Load(for_auxiliary(name))) for name, member in rank_group.auxiliary_models.items())
    reply, *replies = await all_of([own, *others])
    reply.description = "; ".join(each.description for each in (reply, *replies))
    reply.reads_packed_tokens &= all(each.reads_packed_tokens for each in replies)
    return reply


async def step(rank_group: RankGroup, chunks: list[pb.StepChunk]) -> pb.StepReply:
    kl = JobSettings.model_validate_json(chunks[0].header.settings_json).kl
    await _annotate(
        rank_group, chunks, by_the_rank_group="critic" in rank_group.auxiliary_models and kl.in_reward and kl.coef > 0
    )
    reply, *replies = await _on_trainable_models(rank_group, lambda stub: stub.Step(iter(chunks)))
    for other in replies:
        reply.metrics.update(other.metrics)
    return reply


async def evaluate(rank_group: RankGroup, chunks: list[pb.StepChunk]) -> pb.EvaluateReply:
    await _annotate(rank_group, chunks, by_the_rank_group=False)
    return await rank_group.all_ranks(lambda stub: stub.Evaluate(iter(chunks)))


async def save(rank_group: RankGroup, request: pb.WriteRequest) -> pb.WriteReply:
    return (await _on_trainable_models(rank_group, lambda stub: stub.Save(request)))[0]


async def _on_trainable_models(rank_group: RankGroup, call: Call) -> list[Any]:
    others = [member for name, member in rank_group.auxiliary_models.items() if not is_frozen(name)]
    return await all_of([rank_group.all_ranks(call), *(member.call(call(member)) for member in others)])


async def _annotate(rank_group: RankGroup, chunks: list[pb.StepChunk], by_the_rank_group: bool) -> None:
    """Fills each example's `known` with per-token values and log-probabilities from the learner's services.

    It goes chunk by chunk, so that no reply is too large for one message.
    """
    for chunk in chunks if rank_group.auxiliary_models else ():
        asked = pb.StepChunk()
        asked.CopyFrom(chunk)
        asked.header.CopyFrom(chunks[0].header)

        def call(stub: Any, asked: pb.StepChunk = asked) -> Awaitable[pb.AnnotateReply]:
            return stub.Annotate(iter([asked]))

        pending = [member.call(call(member)) for member in rank_group.auxiliary_models.values()]
        for reply in await all_of([*pending, *([rank_group.all_ranks(call)] if by_the_rank_group else [])]):
            for example, annotation in zip(chunk.examples, reply.annotations, strict=True):
                example.known.MergeFrom(annotation)
