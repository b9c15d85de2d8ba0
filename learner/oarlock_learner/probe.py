"""The tokens on which replicas must agree with the learner."""

from collections.abc import Sequence

from oarlock_common.settings import JobSettings


def probe_ids_at(step: int, text_ids: Sequence[int], settings: JobSettings) -> list[int]:
    """Returns the probe for the weights of `step`, made from the job's probe text."""
    return list(text_ids)
