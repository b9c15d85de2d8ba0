from oarlock.data.encoders import Encoded
from oarlock.data.fingerprint import row_text
from oarlock.data.tokens import Tokenized
from oarlock.state.batch_log import BatchLog, Sample
from oarlock_common.formats.model_input import Media, ModelInput
from oarlock_common.formats.packed_tokens import examples_in, packed_chunks
from oarlock_protos.v1.learner_pb2 import StepHeader
from oarlock_protos.v1.rollout_pb2 import GenerateRequest

PROMPT = ModelInput([1, 9, 9, 2], media=(Media("cat", 1, 2),))


def test_media_reach_a_replica_and_through_the_batch_log_the_learner(tmp_path):
    assert ModelInput.prompt_of(GenerateRequest(**PROMPT.as_prompt())) == PROMPT
    log = BatchLog(tmp_path)
    prompts = [PROMPT, ModelInput([1, 2])]
    digest = log.write(1, [Sample(0, 0, 0, **each.as_prompt(), completion_ids=[3], cut_off=False) for each in prompts])
    [chunk] = packed_chunks(StepHeader(), log.read(1, digest))
    assert list(map(ModelInput.prompt_of, examples_in(chunk, memoryview(chunk.tokens)))) == prompts


def test_another_image_is_other_data():
    images = [(), (Media("cat", 0, 1),), (Media("dog", 0, 1),)]
    assert len({row_text(Encoded([Tokenized([9, 2], [False, True], media=media)])) for media in images}) == 3
