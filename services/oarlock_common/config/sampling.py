"""Builds the `SamplingParams` message, which vLLM samples with and the learner computes log-probabilities with."""

from oarlock_common.config.section import Section
from oarlock_protos.v1.common_pb2 import SamplingParams

# The model's own distribution.
UNSCALED = SamplingParams(temperature=1)


def sampling_params(section: Section) -> SamplingParams:
    """Fills each field of the message from the setting of the same name in a job's `rollout` or `eval` section."""
    return SamplingParams(**{name: getattr(section, name, None) for name in SamplingParams.DESCRIPTOR.fields_by_name})
