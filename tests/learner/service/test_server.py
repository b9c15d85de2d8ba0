"""The Learner contract, on a fake engine."""

import grpc
import pytest

from oarlock.orchestrator.workers.learner import step_chunks
from oarlock_protos.v1 import learner_pb2 as pb
from oarlock_protos.v1.common_pb2 import Job
from oarlock_protos.v1.learner_pb2_grpc import LearnerStub
from tests.support.processes import wait_until
from tests.support.services import read_journal, start_service
from tests.support.settings import make_settings

SETTINGS = make_settings().model_dump_json()
EXAMPLE = pb.Example(prompt_ids=[1], completion_ids=[2], sampler_logprobs=[-1], versions=[0])


def load(learner, settings=SETTINGS, **checkpoint):
    job = Job(id="job", settings_json=settings)
    return learner.Load(pb.LoadLearnerRequest(job=job, probe_token_ids=[1, 2, 3], **checkpoint))


def start(processes, folder, **script):
    learner = LearnerStub(start_service(processes, "learner", folder, script))
    load(learner)
    return learner


def step(number, batch_hash="a", examples=(EXAMPLE,), job_id="job"):
    header = pb.StepHeader(
        job_id=job_id, step=number, batch_hash=batch_hash, settings_json=SETTINGS, example_count=len(examples)
    )
    return step_chunks(header, examples)


@pytest.mark.slow
def test_g1_a_step_is_applied_once_and_in_order(processes, tmp_path):
    learner = start(processes, tmp_path, step_s=0.5)
    abandoned = learner.Step.future(step(1))
    wait_until(lambda: read_journal(tmp_path, "train"))
    abandoned.cancel()
    during, after = learner.Step(step(1)), learner.Step(step(1))
    assert during.weights == after.weights and after.weights.version.step == 1

    for request in (step(1, batch_hash="b"), step(3), step(0)):
        with pytest.raises(grpc.RpcError, match="step 2 is next"):
            learner.Step(request)
    with pytest.raises(grpc.RpcError, match="'other' is not running here"):
        learner.Step(step(2, job_id="other"))
    with pytest.raises(grpc.RpcError, match="a log-probability and a version for each"):
        learner.Step(step(2, examples=[pb.Example(prompt_ids=[1], completion_ids=[2])]))
    assert [entry["step"] for entry in read_journal(tmp_path, "train")] == [1]

    large = pb.Example(prompt_ids=[100_000] * 100_000)
    assert learner.Step(step(2, examples=[large] * 25)).weights.version.step == 2  # More than one message's worth.
    assert len(read_journal(tmp_path, "train")[-1]["examples"]) == 25
    with pytest.raises(grpc.RpcError) as refusal:
        learner.Publish(pb.PublishRequest(job_id="job", version=after.weights.version))
    assert refusal.value.code() == grpc.StatusCode.ABORTED


def test_g8_a_checkpoint_appears_whole_or_not_at_all_and_damage_is_found(processes, tmp_path):
    learner, folder = start(processes, tmp_path, full_disk_at_save=2), tmp_path / "checkpoints"
    saved = learner.Step(step(1)).weights.version
    learner.Save(pb.WriteRequest(job_id="job", step=1, folder=str(folder / "1")))
    learner.Step(step(2))
    with pytest.raises(grpc.RpcError, match="step 2, not 1"):
        learner.Save(pb.WriteRequest(job_id="job", step=1, folder=str(folder / "1")))
    with pytest.raises(grpc.RpcError, match="No space left"):
        learner.Save(pb.WriteRequest(job_id="job", step=2, folder=str(folder / "2")))
    assert [path.name for path in folder.iterdir()] == ["1"]

    checkpoint = {"checkpoint_dir": str(folder / "1"), "checkpoint_step": 1}
    assert load(learner, **checkpoint).weights.version == saved
    with pytest.raises(grpc.RpcError, match=r"learner\.zero_stage=0 and cannot be loaded with 3"):
        load(learner, make_settings(learner={"zero_stage": 3}).model_dump_json(), **checkpoint)
    (folder / "1" / "weights").write_bytes(bytes(32))
    with pytest.raises(grpc.RpcError, match="is damaged: weights has changed"):
        load(learner, **checkpoint)


@pytest.mark.slow
def test_a_rank_that_dies_is_named_and_its_weights_are_not_used_again(processes, tmp_path):
    learner = start(processes, tmp_path, crash_at=1)
    with pytest.raises(grpc.RpcError, match="rank 0 exited with status 3"):
        learner.Step(step(1))
    with pytest.raises(grpc.RpcError, match="the service is failed"):
        learner.Save(pb.WriteRequest(job_id="job", step=0, folder=str(tmp_path / "0")))
