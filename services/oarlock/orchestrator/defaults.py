"""Fills in the settings whose defaults depend on the model or on the devices. After this, nothing changes them."""

from collections import Counter
from collections.abc import Sequence

from oarlock.models import ModelFolder
from oarlock_common.errors import InputError
from oarlock_common.settings import JobSettings
from oarlock_protos.v1.orchestrator_pb2 import ServiceInfo

_PROMPT_TOKENS = 1024
_SUPERVISED_TOKENS = 2048


def for_model(settings: JobSettings, model: ModelFolder) -> JobSettings:
    asked, context = settings.data.max_length, model.context_length
    if asked and context and asked > context:
        raise InputError(f"data.max_length is {asked}, but the model's context is {context} tokens. Lower it.")
    usual = _PROMPT_TOKENS + settings.max_sampled_tokens if settings.samples_answers else _SUPERVISED_TOKENS
    return settings.replace("data", max_length=asked or min(usual, context or usual))


def for_devices(settings: JobSettings, learner: ServiceInfo, replicas: Sequence[ServiceInfo]) -> JobSettings:
    rollout = settings.rollout
    training = learner.devices[: settings.learner.ranks]
    sampling = [device for replica in replicas for device in replica.devices[: rollout.tensor_parallel_size]]
    shared = bool({device.id for device in training} & {device.id for device in sampling})

    if rollout.weight_transfer == "nccl" and shared and training[0].kind != "cpu":
        raise InputError("NCCL cannot join two processes on one GPU. Set rollout.weight_transfer=host.")

    dtype = settings.learner.dtype
    if dtype == "auto":
        dtype = "bf16" if all(device.fast_bf16 for device in training) else "fp32"
    settings = settings.replace("learner", dtype=dtype)
    settings = settings.replace("learner", zero_stage=settings.learner.stage)
    if not replicas:
        return settings
    memory_share = rollout.memory_share
    if memory_share is None and (on_gpus := Counter(device.id for device in sampling if device.kind != "cpu")):
        memory_share = round((0.6 if rollout.take_turns else 0.35 if shared else 0.85) / max(on_gpus.values()), 3)
    return settings.replace(
        "rollout",
        dtype=dtype if rollout.dtype == "auto" else rollout.dtype,
        max_staleness=(0 if shared or rollout.take_turns else 1)
        if rollout.max_staleness is None
        else rollout.max_staleness,
        memory_share=memory_share,
    )
