import torch

from oarlock_learner.engines.auxiliary_engine import annotations
from oarlock_learner.training.per_token import PerToken
from oarlock_protos.v1.learner_pb2 import Annotation, Example


def test_outputs_reach_another_service_whether_or_not_they_have_a_field():
    examples = [Example(prompt_ids=[1], completion_ids=ids) for ids in ([2, 3], [4])]

    def model(scale):
        return lambda settings, given: PerToken(given, (scale * torch.tensor(list(e.completion_ids)) for e in given))

    for name, scale in (("values", 1.0), ("teacher_logprobs", -0.5)):
        for example, sent in zip(examples, annotations({name: model(scale)}, None, examples), strict=True):
            example.known.MergeFrom(Annotation.FromString(sent.SerializeToString()))
    assert list(examples[0].known.values) == [2, 3]
    assert [PerToken.given(examples, "teacher_logprobs")[each].tolist() for each in examples] == [[-1, -1.5], [-2]]
    assert PerToken.given(examples, "reference_logprobs") is PerToken.given(examples, "other") is None
