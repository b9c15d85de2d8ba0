"""Which GPUs each local service gets."""

from collections.abc import Mapping, Sequence

from oarlock_common import devices
from oarlock_common.errors import InputError


def place(gpus: Sequence[str], ranks: int, replicas: int, replica_size: int) -> tuple[list[str], list[list[str]]]:
    """The learner's GPUs, and each replica's. Replicas take those that the learner leaves, then wrap round."""
    for setting, wanted in (
        ("learner.ranks", ranks),
        ("rollout.tensor_parallel_size", replica_size),
    ):
        if wanted > len(gpus):
            raise InputError(f"{setting} is {wanted}, but only {len(gpus)} GPU(s) are visible. Lower it.")
    starts = (ranks + replica * replica_size for replica in range(replicas))
    return list(gpus[:ranks]), [[gpus[(start + i) % len(gpus)] for i in range(replica_size)] for start in starts]


class Layout:
    """How many services of each role to start, and the GPUs of each."""

    def __init__(
        self, counts: Mapping[str, int], learner_gpus: int, replica_gpus: int, companion_gpus: Sequence[int] = ()
    ) -> None:
        """`companion_gpus` has an entry for each further service of a learner."""
        self.companions, self._sizes = len(companion_gpus), [learner_gpus, *companion_gpus] * counts["learner"]
        self.counts, self._replica_gpus = counts, replica_gpus
        self._gpus = [device.id for device in devices.detect() if device.kind == "cuda"]
        if self._gpus and companion_gpus and (wanted := sum(self._sizes)) > len(self._gpus):
            raise InputError(f"The learner and its companions want {wanted} GPUs, and {len(self._gpus)} are visible.")
        self.environment("learner", 0)  # Refuses what cannot fit.

    def environment(self, role: str, index: int) -> dict[str, str]:
        """Among the learners' services, each learner's companions follow it."""
        if not self._gpus or role == "reward":
            return {}
        learners, replicas = place(self._gpus, sum(self._sizes), index + 1, self._replica_gpus)
        own = learners[sum(self._sizes[:index]) : sum(self._sizes[: index + 1])]
        return devices.visibility(own if role == "learner" else replicas[index])
