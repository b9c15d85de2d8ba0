"""Which GPUs each local service gets."""

from collections.abc import Sequence

from oarlock_common.errors import InputError


def place(gpus: Sequence[str], ranks: int, replicas: int, replica_size: int) -> tuple[list[str], list[list[str]]]:
    """The learner's GPUs, and each replica's. Replicas take those that the learner leaves, then wrap round."""
    for setting, wanted in (("learner.ranks", ranks), ("rollout.tensor_parallel_size", replica_size)):
        if wanted > len(gpus):
            raise InputError(f"{setting} is {wanted}, but only {len(gpus)} GPU(s) are visible. Lower it.")
    starts = (ranks + replica * replica_size for replica in range(replicas))
    return list(gpus[:ranks]), [[gpus[(start + i) % len(gpus)] for i in range(replica_size)] for start in starts]
