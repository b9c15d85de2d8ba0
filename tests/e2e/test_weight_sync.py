"""Real vLLM takes damaged pushes, half-done loads and pushes in mid-answer, judged by plain transformers."""

import uuid

import grpc
import pytest
import torch
import zmq

from oarlock.orchestrator.workers.learner import step_chunks
from oarlock_protos.v1 import learner_pb2, rollout_pb2
from oarlock_protos.v1.common_pb2 import Job, WeightsManifest
from oarlock_protos.v1.learner_pb2_grpc import LearnerStub
from oarlock_protos.v1.rollout_pb2_grpc import RolloutStub
from tests.support import oracle
from tests.support.fault_points import Faults
from tests.support.services import start_service
from tests.support.settings import make_settings

pytestmark = pytest.mark.slow

PROMPT = list(range(10, 110))  # Several cache blocks, which a group shares.


class Rig:
    """Three versions from a real learner, as bytes and as plain models, and a real replica to push them to by hand."""

    def __init__(self, processes, folder, model, **more):
        settings = make_settings(data={"max_length": 512}, timeouts={"stall_s": 5}, **more).model_dump_json()
        job, self.faults = Job(id="j", settings_json=settings, model_dir=str(model)), Faults(folder / "faults")
        self.replica = RolloutStub(start_service(processes, "rollout", folder, real=True, env=self.faults.environment))
        loading = self.replica.Load.future(rollout_pb2.LoadRolloutRequest(job=job))
        learner = LearnerStub(start_service(processes, "learner", folder, real=True))
        learner.Load(learner_pb2.LoadLearnerRequest(job=job, probe_token_ids=PROMPT[:24]))
        self.versions, self.models = {}, {}
        inbox = zmq.Context.instance().socket(zmq.PULL)
        endpoint = f"tcp://127.0.0.1:{inbox.bind_to_random_port('tcp://127.0.0.1')}"
        for step in (1, 2, 3):
            examples = oracle.random_examples(oracle.load(model), step)
            header = learner_pb2.StepHeader(
                job_id="j", step=step, lr=0.02, settings_json=settings, example_count=len(examples)
            )
            manifest = learner.Step(step_chunks(header, examples)).weights
            sending = learner.Publish.future(
                learner_pb2.PublishRequest(job_id="j", version=manifest.version, endpoint=endpoint)
            )
            self.versions[step] = manifest, [inbox.recv_multipart()[1:] for _ in manifest.tensors]
            sending.result()
            learner.Export(learner_pb2.WriteRequest(job_id="j", step=step, folder=str(folder / f"model-{step}")))
            self.models[step] = oracle.load(folder / f"model-{step}")
        inbox.close()
        self._socket = zmq.Context.instance().socket(zmq.PUSH)
        self._socket.linger = 0
        self._socket.connect(loading.result().weights_endpoint)

    def push(self, step, damage=list, manifest=None):
        transfer, (own, buckets) = uuid.uuid4().hex, self.versions[step]
        for bucket in damage(buckets):
            self._socket.send_multipart([transfer.encode(), *bucket])
        self.replica.ReceiveWeights(
            rollout_pb2.ReceiveWeightsRequest(job_id="j", weights=manifest or own, transfer_id=transfer)
        )

    def generate(self, tokens=8, seeds=(1,)):
        request = rollout_pb2.GenerateRequest(
            job_id="j", prompt_ids=PROMPT, seeds=seeds, max_new_tokens=tokens, temperature=0.8
        )
        return self.replica.Generate.future(request)

    @torch.no_grad()
    def gaps(self, completion, step):
        expected = oracle.scores(self.models[step], PROMPT, list(completion.token_ids), 0.8)[0]
        return (expected - torch.tensor(completion.logprobs)).abs()

    def assert_serves(self, step):
        [completion] = self.generate().result().completions
        assert set(completion.versions) == {step} and self.gaps(completion, step).max() < 1e-3

    def assert_tokens_follow_their_versions(self, old, new):
        under_way = self.faults.at("tokens", "note", count=20)
        answers = self.generate(tokens=400, seeds=range(8))
        under_way.wait()
        self.push(new)
        mixed = [each for each in answers.result().completions if set(each.versions) == {old, new}]
        assert mixed
        for completion in mixed:
            is_new, gaps = (
                torch.tensor(completion.versions) == new,
                [self.gaps(completion, step) for step in (old, new)],
            )
            own, other = torch.where(is_new, gaps[1], gaps[0]), torch.where(is_new, gaps[0], gaps[1])
            print(f"{int((~is_new).sum())} old and {int(is_new.sum())} new tokens; largest gap {own.max():.1e}")
            assert own.max() < 1e-3 and other.mean() > 0.05
            assert len(completion.token_ids) <= 400 and completion.cut_off == (
                completion.token_ids[-1] != 1 and len(completion.token_ids) == 400
            )


@pytest.mark.long
def test_only_whole_weights_are_served_and_each_token_has_its_version(processes, tmp_path, tiny_model):
    rig = Rig(processes, tmp_path, tiny_model())
    rig.push(1)
    for damage, problem in [
        (lambda b: [[b[0][0], bytes([b[0][1][0] ^ 1]) + b[0][1][1:]], *b[1:]], "arrived damaged"),
        (lambda b: [[b[0][0], b[0][1][:-1]], *b[1:]], "out of order"),
        (lambda b: [b[0], *b], "out of order"),
        (lambda b: [b[1], b[0], *b[2:]], "out of order"),
        (lambda b: [b[0], *b[2:]], "out of order"),
        (lambda b: b[: len(b) // 2], "weight channel stalled"),
    ]:
        with pytest.raises(grpc.RpcError, match=problem):
            rig.push(2, damage)
        rig.assert_serves(1)

    tensors = rig.versions[2][0].tensors
    half_way = rig.faults.at("loading_tensor", "raise", name=tensors[len(tensors) // 2].name)
    with pytest.raises(grpc.RpcError):
        rig.push(2)
    assert half_way.fired()
    with pytest.raises(grpc.RpcError, match="no verified weights"):
        rig.generate().result()
    rig.push(2)
    rig.assert_serves(2)
    rig.assert_tokens_follow_their_versions(2, 3)


@pytest.mark.faults
def test_the_same_with_an_adapter(processes, tmp_path, tiny_model):
    rig = Rig(processes, tmp_path, tiny_model(), lora={"rank": 8})
    rig.push(1)
    for_another_base = WeightsManifest.FromString(rig.versions[2][0].SerializeToString())
    for_another_base.base_hash = "another"
    with pytest.raises(grpc.RpcError, match="belongs on other weights"):
        rig.push(2, manifest=for_another_base)
    rig.push(2)
    rig.assert_serves(2)
    rig.assert_tokens_follow_their_versions(2, 3)
