"""Samples a prompt's completions on the rollout replicas, and stores them as they arrive."""

from oarlock.data.dataset import Record
from oarlock.orchestrator.rl.groups import Completion, GroupRequest
from oarlock.orchestrator.sources.base import Context
from oarlock.orchestrator.workers.replicas import ReplicaPool
from oarlock.state.group_store import key_of
from oarlock_common.formats.model_input import ModelInput
from oarlock_protos.v1.rollout_pb2 import GenerateReply, GenerateRequest


class Sampler:
    def __init__(self, context: Context, replicas: ReplicaPool) -> None:
        self._settings = context.settings
        self._tokens = context.inputs.tokens
        self._job_id = context.activity.job_id
        self._replicas = replicas
        self._store = context.groups
        self._model = (context.inputs.fingerprints["model"], self._settings.rollout.dtype, self._settings.lora)

    async def completions(self, request: GroupRequest, record: Record, seeds: list[int]) -> list[Completion]:
        return await self.continue_from(request, record.encoded.sequences[0], seeds)

    def room_after(self, length: int) -> int:
        """Returns how many tokens may be generated after a prompt of `length` tokens."""
        return min(self._settings.rollout.max_new_tokens, (self._settings.data.max_length or 0) - length)

    async def continue_from(self, request: GroupRequest, prompt: ModelInput, seeds: list[int]) -> list[Completion]:
        call = GenerateRequest(
            **prompt.as_prompt(),
            seeds=seeds,
            max_new_tokens=self.room_after(len(prompt.ids)),
            temperature=request.sampling.temperature,
            stop_token_ids=self._tokens.stop_ids,
            min_version=request.min_version,
        )
        # Stored keys predate `sampling`, so only its other options may add to one.
        options = [(field.name, value) for field, value in request.sampling.ListFields() if field.name != "temperature"]
        key = key_of(self._model, call.SerializeToString(), *options)
        call.MergeFrom(GenerateRequest(job_id=self._job_id, sampling=request.sampling))
        if stored := self._store.get(key):
            replica = stored[0]
            reply = GenerateReply.FromString(stored[1])
        else:
            replica, reply = await self._replicas.generate(call)
            self._store.put(key, request.needed_until, replica, reply.SerializeToString())
        return [
            Completion(
                seed=seed,
                prompt=prompt,
                token_ids=list(completion.token_ids),
                logprobs=list(completion.logprobs),
                versions=list(completion.versions),
                text=self._tokens.decode(completion.token_ids),
                cut_off=completion.cut_off,
                replicas=[replica],
                weights=reply.weights,
            )
            for seed, completion in zip(seeds, reply.completions, strict=True)
        ]
