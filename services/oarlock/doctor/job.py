"""Whether a job would fit on this machine, laid out as `oarlock run` would lay it out."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from oarlock.doctor import estimate, machine
from oarlock.doctor.finding import Finding, gigabytes, ok
from oarlock.launch.placement import place
from oarlock.models import resolve_model
from oarlock.orchestrator import defaults
from oarlock_common import devices
from oarlock_common.settings import JobSettings
from oarlock_protos.v1.orchestrator_pb2 import ServiceInfo

_SMALLER = (
    "Try learner.gradient_checkpointing, a lower learner.micro_batch_tokens, more learner.ranks at a higher "
    "learner.zero_stage, learner.offload_optimizer, or lora."
)
_CPU_PASS_TOKENS = 768


def fit(settings: JobSettings) -> Iterator[Finding]:
    model = resolve_model(settings.model, settings.hub, weights=False)
    shape, settings = estimate.Shape.of(model.config), defaults.for_model(settings, model)
    found = {device.id: device for device in devices.detect()}
    sizes, ranks, count = devices.gpu_memory_bytes(), settings.learner.ranks, settings.services_needed()["rollout"]
    holders = ["learner"] * ranks + [name for name, each in settings.companion_ranks.items() for _ in range(each)]
    if on_gpus := found.keys() <= sizes.keys():
        training, sampling = place(list(found), len(holders), count, settings.rollout.tensor_parallel_size)
    else:
        training, sampling = [next(iter(found))] * len(holders), [[next(iter(found))]] * count
    services = [ServiceInfo(devices=[found[name] for name in names]) for names in (training, *sampling)]
    settings = defaults.for_devices(settings, services[0], services[1:])

    tokens, replica = settings.learner.micro_batch_tokens, estimate.replica(settings, shape)
    if not on_gpus:  # A pass there holds little more than one group.
        group = settings.rollout.group_size * settings.max_sampled_tokens if count else 0
        tokens = min(tokens, max(_CPU_PASS_TOKENS, group))
    ranks_on, replicas_on = Counter(training), Counter(name for names in sampling for name in names)
    for number, name in enumerate(ranks_on | replicas_on):
        total, label = (sizes[name], f"GPU {number}") if on_gpus else (machine.host_memory_bytes(), "Host memory")
        share = total * (settings.rollout.memory_share or 0) if on_gpus else replica
        if replicas_on[name] and share < replica:
            text = f"{label}: a replica needs about {gigabytes(replica)}, and its share is {gigabytes(share)}."
            yield Finding("error", text, "Raise rollout.memory_share or rollout.tensor_parallel_size.")
        here = (holder for holder, device in zip(holders, training, strict=True) if device == name)
        learning = sum(estimate.rank(holder, settings, shape, tokens, on_cpu=not on_gpus) for holder in here)
        sampled = replicas_on[name] * share
        if on_gpus and learning and sampled and settings.rollout.take_turns:  # The fuller of the two turns counts.
            waiting = estimate.stepped_aside(settings, shape)
            learning, sampled = max((learning, 0.0), (waiting, sampled), key=sum)
        text = (
            f"{label}: about {gigabytes(learning + sampled)} of {gigabytes(total)} "
            f"(learner {gigabytes(learning)}, replicas {gigabytes(sampled)})."
        )
        yield ok(text) if learning + sampled <= total else Finding("error", text, _SMALLER)
    fix = "Free some, lower checkpoint.keep, or choose another output_dir."
    yield from machine.disk(Path(settings.output_dir), estimate.disk(settings, shape), "the run", fix)
