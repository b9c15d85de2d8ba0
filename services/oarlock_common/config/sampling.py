"""Builds the `SamplingParams` message, which vLLM samples with and the learner computes log-probabilities with."""

from oarlock_common.config.section import Section
from oarlock_protos.v1.common_pb2 import SamplingParams

# The model's own distribution.
UNSCALED = SamplingParams(temperature=1)


def sampling_params(section: Section) -> SamplingParams:
    """Returns the message for a job's `rollout` or `eval` section, from the settings named as its fields are."""
    return SamplingParams(**{name: getattr(section, name, None) for name in SamplingParams.DESCRIPTOR.fields_by_name})
