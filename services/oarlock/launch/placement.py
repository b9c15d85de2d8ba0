"""Which GPUs each local service gets."""

from collections.abc import Mapping, Sequence

from oarlock_common import devices
from oarlock_common.errors import InputError


def place(gpus: Sequence[str], ranks: int, replicas: int, replica_size: int) -> tuple[list[str], list[list[str]]]:
    """The learner's GPUs, and each replica's. Replicas take those that the learner leaves, then wrap round."""
    for setting, wanted in (("learner.ranks", ranks), ("rollout.tensor_parallel_size", replica_size)):
        if wanted > len(gpus):
            raise InputError(f"{setting} is {wanted}, but only {len(gpus)} GPU(s) are visible. Lower it.")
    starts = (ranks + replica * replica_size for replica in range(replicas))
    return list(gpus[:ranks]), [[gpus[(start + i) % len(gpus)] for i in range(replica_size)] for start in starts]


class Layout:
    """How many services of each role to start, and the GPUs of each."""

    def __init__(self, counts: Mapping[str, int], learner_gpus: int, replica_gpus: int) -> None:
        self.counts, self._learner_gpus, self._replica_gpus = counts, learner_gpus, replica_gpus
        self._gpus = [device.id for device in devices.detect() if device.kind == "cuda"]
        self.environment("learner", 0)  # Refuses what cannot fit.

    def environment(self, role: str, index: int) -> dict[str, str]:
        if not self._gpus or role == "reward":
            return {}
        each = self._learner_gpus
        learners, replicas = place(self._gpus, each * self.counts["learner"], index + 1, self._replica_gpus)
        return devices.visibility(learners[index * each :][:each] if role == "learner" else replicas[index])
