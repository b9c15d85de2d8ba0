from oarlock_common.config.rollout_settings import RolloutSettings
from oarlock_common.config.sampling import sampling_params
from oarlock_common.config.settings import EvalSettings
from oarlock_protos.v1.common_pb2 import SamplingParams


def test_a_greedy_evaluation_sends_its_zero_and_so_does_not_get_vllms_default():
    sent = SamplingParams.FromString(sampling_params(EvalSettings()).SerializeToString())
    assert [(field.name, value) for field, value in sent.ListFields()] == [("temperature", 0)]
    assert sampling_params(RolloutSettings(temperature=0.7)).temperature == 0.7


def test_each_option_is_a_rollout_setting():
    assert set(SamplingParams.DESCRIPTOR.fields_by_name) <= set(RolloutSettings.model_fields)
