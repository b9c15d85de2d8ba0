"""GPU placement: which GPUs each local service gets."""

from collections.abc import Mapping, Sequence
from typing import Self, TypeVar

from oarlock_common.config.reward_settings import parse_spec
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import InputError
from oarlock_common.process import devices

Gpu = TypeVar("Gpu")


def visible_gpus() -> list[str]:
    return [device.id for device in devices.detect() if device.kind == "cuda"]


def place(gpus: Sequence[Gpu], ranks: int, replicas: int, replica_size: int) -> tuple[list[Gpu], list[list[Gpu]]]:
    """Returns the learner's GPUs and each replica's. Replicas take the free ones, then wrap around (colocation)."""
    for setting, wanted in (
        ("learner.ranks", ranks),
        ("rollout.tensor_parallel_size", replica_size),
    ):
        if wanted > len(gpus):
            raise InputError(f"{setting} is {wanted}, but only {len(gpus)} GPU(s) are visible. Lower it.")
    starts = (ranks + replica * replica_size for replica in range(replicas))
    return list(gpus[:ranks]), [[gpus[(start + i) % len(gpus)] for i in range(replica_size)] for start in starts]


def reward_device(settings: JobSettings) -> str:
    """The `device` of the job's reward model, such as "cuda" or "cuda:3". Empty if none is on a GPU."""
    parts = settings.reward.parts if settings.reward and settings.traits.needs_reward else []
    named = (str(part.options.get("device")) for part in parts if parse_spec(part.use).kind == "model")
    return max((device for device in named if device.startswith("cuda")), default="")


def set_aside_for_reward(settings: JobSettings, gpus: Sequence[Gpu]) -> tuple[list[Gpu], Gpu | None]:
    """Returns the GPUs for the learner and replicas, and the reward model's GPU: the one it names, or the last.

    The reward model has that GPU to itself, unless the other services need exactly as many as there are.
    """
    if not (device := reward_device(settings)) or not gpus:
        return list(gpus), None
    number = device.partition(":")[2] or str(len(gpus) - 1)
    if not number.isdecimal() or int(number) >= len(gpus):
        raise InputError(f"The reward model's device is {device}, and {len(gpus)} GPU(s) are visible. Write `cuda`.")
    rest = list(gpus)
    own = rest.pop(int(number))
    training = settings.learner.ranks + sum(settings.auxiliary_ranks.values())
    size = settings.rollout.tensor_parallel_size
    is_needed = len(gpus) == training + settings.rollout.replicas * size or len(gpus) <= max(training, size)
    return [*rest, own] if is_needed else rest, own


class Layout:
    """How many services of each role to start, and the GPUs of each."""

    def __init__(
        self,
        counts: Mapping[str, int],
        learner_gpus: int,
        replica_gpus: int,
        auxiliary_gpus: Sequence[int] = (),
        gpus: Sequence[str] | None = None,
        reward_gpu: str | None = None,
    ) -> None:
        """Checks that the services fit on the GPUs.

        `auxiliary_gpus` has the GPU count of each auxiliary model (critic, reference) that runs as a separate service.
        `gpus` are the GPUs for learners and replicas, by default all. With no `reward_gpu`, reward services see all.
        """
        self.auxiliary_count = len(auxiliary_gpus)
        self._sizes = [learner_gpus, *auxiliary_gpus] * counts["learner"]
        self.counts = counts
        self._replica_gpus = replica_gpus
        self._gpus = visible_gpus() if gpus is None else list(gpus)
        self._reward_gpu = reward_gpu
        if self._gpus and auxiliary_gpus and (wanted := sum(self._sizes)) > len(self._gpus):
            raise InputError(
                f"The learner and its auxiliary models want {wanted} GPUs, and {len(self._gpus)} are visible."
            )
        self.environment("learner", 0)  # Refuses what cannot fit.

    @classmethod
    def of_job(cls, settings: JobSettings) -> Self:
        gpus, for_reward = set_aside_for_reward(settings, visible_gpus())
        sizes = settings.learner.ranks, settings.rollout.tensor_parallel_size, list(settings.auxiliary_ranks.values())
        # A model that names its GPU by number must go on seeing them all.
        return cls(settings.services_needed(), *sizes, gpus, for_reward if reward_device(settings) == "cuda" else None)

    def environment(self, role: str, index: int) -> dict[str, str]:
        """Returns the environment variables that give a service its GPUs.

        For the learner role, `index` counts each learner and then the services of its auxiliary models.
        """
        if role == "reward":
            return devices.visibility([self._reward_gpu]) if self._reward_gpu else {}
        if not self._gpus:
            return {}
        learners, replicas = place(self._gpus, sum(self._sizes), index + 1, self._replica_gpus)
        own = learners[sum(self._sizes[:index]) : sum(self._sizes[: index + 1])]
        return devices.visibility(own if role == "learner" else replicas[index])
