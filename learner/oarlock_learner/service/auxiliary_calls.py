"""A gang's work, where the critic or the reference has a service of its own.

They are part of one learner: they load, step and save with it, and the failure of any is the learner's.
"""

from collections.abc import Awaitable
from typing import Any

from oarlock_common.config.settings import JobSettings
from oarlock_common.tasks import all_of
from oarlock_learner.service.rank_group import Call, Gang
from oarlock_protos.v1 import learner_pb2 as pb


async def load(gang: Gang, request: pb.LoadLearnerRequest, own: Awaitable[pb.LoadLearnerReply]) -> pb.LoadLearnerReply:
    def for_companion(name: str) -> pb.LoadLearnerRequest:
        named = pb.LoadLearnerRequest(companion=name)
        named.MergeFrom(request)
        return named

    others = (member.call(member.Load(for_companion(name))) for name, member in gang.companions.items())
    reply, *replies = await all_of([own, *others])
    reply.description = "; ".join(each.description for each in (reply, *replies))
    return reply


async def step(gang: Gang, chunks: list[pb.StepChunk]) -> pb.StepReply:
    kl = JobSettings.model_validate_json(chunks[0].header.settings_json).kl
    await _annotate(gang, chunks, by_the_gang="critic" in gang.companions and kl.in_reward and kl.coef > 0)
    reply, *replies = await _with_critic(gang, lambda stub: stub.Step(iter(chunks)))
    for other in replies:
        reply.metrics.update(other.metrics)
    return reply


async def evaluate(gang: Gang, chunks: list[pb.StepChunk]) -> pb.EvaluateReply:
    await _annotate(gang, chunks, by_the_gang=False)
    return await gang.all_ranks(lambda stub: stub.Evaluate(iter(chunks)))


async def save(gang: Gang, request: pb.WriteRequest) -> pb.WriteReply:
    return (await _with_critic(gang, lambda stub: stub.Save(request)))[0]


async def _with_critic(gang: Gang, call: Call) -> list[Any]:
    critic = gang.companions.get("critic")
    return await all_of([gang.all_ranks(call), *([critic.call(call(critic))] if critic else [])])


async def _annotate(gang: Gang, chunks: list[pb.StepChunk], by_the_gang: bool) -> None:
    """Fills in each example's `known`. It goes chunk by chunk, so that no reply is too large for one message."""
    for chunk in chunks if gang.companions else ():
        asked = pb.StepChunk(header=chunks[0].header, examples=chunk.examples)

        def call(stub: Any, asked: pb.StepChunk = asked) -> Awaitable[pb.AnnotateReply]:
            return stub.Annotate(iter([asked]))

        pending = [member.call(call(member)) for member in gang.companions.values()]
        for reply in await all_of([*pending, *([gang.all_ranks(call)] if by_the_gang else [])]):
            for example, annotation in zip(chunk.examples, reply.annotations, strict=True):
                example.known.MergeFrom(annotation)
