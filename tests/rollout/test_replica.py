"""The Rollout contract and the weight channel (G6), on a fake engine."""

import uuid

import grpc
import pytest
import zmq

from oarlock_common.weight_sync.weights import content_hash
from oarlock_protos.v1 import rollout_pb2 as pb
from oarlock_protos.v1.common_pb2 import Job, TensorSpec, WeightsManifest, WeightsVersion
from oarlock_protos.v1.rollout_pb2_grpc import RolloutStub
from tests.support.fakes import probe
from tests.support.processes import wait_until
from tests.support.services import read_journal, start_service
from tests.support.settings import make_settings


def manifest(step, data, probed=None):
    specs = [TensorSpec(name="w", dtype="uint8", shape=[len(data)], size_bytes=len(data))]
    return WeightsManifest(
        version=WeightsVersion(step=step, hash=content_hash(specs, [memoryview(data)])),
        tensors=specs,
        probe_token_ids=range(9),
        probe_logprobs=probe(probed or data, range(9)),
    )


class Driver:
    def __init__(self, processes, folder, **script):
        self.stub = RolloutStub(start_service(processes, "rollout", folder, script))
        job = Job(id="job", settings_json=make_settings().model_dump_json())
        self.socket = zmq.Context.instance().socket(zmq.PUSH)
        self.socket.linger = 0
        self.socket.connect(self.stub.Load(pb.LoadRolloutRequest(job=job)).weights_endpoint)

    def push(self, weights, *buckets):
        transfer = uuid.uuid4().hex
        for offset, data in buckets:
            self.socket.send_multipart([transfer.encode(), offset.to_bytes(8), data])
        return self.stub.ReceiveWeights(pb.ReceiveWeightsRequest(job_id="job", weights=weights, transfer_id=transfer))

    def generate(self, min_version=0):
        request = pb.GenerateRequest(job_id="job", prompt_ids=[1], seeds=[1], max_new_tokens=5, min_version=min_version)
        return self.stub.Generate.future(request)

    def version(self):
        [version] = set(self.generate().result().completions[0].versions)
        return version


def test_g6_only_whole_verified_weights_are_served(processes, tmp_path):
    replica = Driver(processes, tmp_path)
    with pytest.raises(grpc.RpcError, match="no verified weights"):
        replica.version()
    replica.push(manifest(1, b"aaaabbbb"), (0, b"aaaa"), (4, b"bbbb"))
    assert replica.version() == 1
    with pytest.raises(grpc.RpcError, match="no verified weights of step 2"):
        replica.generate(min_version=2).result()

    for buckets, problem in [
        ([(0, b"cccc"), (4, b"dddX")], "damaged"),
        ([(0, b"cccc"), (4, b"ddddd")], "damaged"),
        ([(4, b"dddd"), (0, b"cccc")], "out of order"),
        ([(0, b"cccc"), (0, b"cccc"), (4, b"dddd")], "out of order"),
        ([(0, b"ccc"), (4, b"dddd")], "out of order"),
    ]:
        with pytest.raises(grpc.RpcError, match=problem):
            replica.push(manifest(2, b"ccccdddd"), *buckets)
        assert replica.version() == 1  # The engine was never touched.

    for weights, data, problem in [
        (manifest(3, b"fail"), b"fail", "half of the tensors"),
        (manifest(3, b"eeee", probed=b"other"), b"eeee", "disagrees with the learner"),
    ]:
        with pytest.raises(grpc.RpcError, match=problem):
            replica.push(weights, (0, data))
        with pytest.raises(grpc.RpcError, match="no verified weights"):
            replica.version()
        assert replica.push(manifest(4, b"good"), (0, b"good")).probe_gap == 0
        assert replica.version() == 4


def test_an_adapter_is_taken_only_on_the_base_that_it_names(processes, tmp_path):
    replica, base, adapter = Driver(processes, tmp_path), manifest(0, b"base"), manifest(1, b"lora")
    del base.probe_token_ids[:], base.probe_logprobs[:]
    adapter.adapter_config_json, adapter.base_hash = "{}", base.version.hash
    with pytest.raises(grpc.RpcError, match="belongs on other weights"):
        replica.push(adapter, (0, b"lora"))
    replica.push(base, (0, b"base"))
    with pytest.raises(grpc.RpcError, match="no verified weights"):
        replica.version()
    replica.push(adapter, (0, b"lora"))
    assert replica.version() == 1


@pytest.mark.slow
def test_g5_a_completion_under_way_goes_on_with_the_new_weights(processes, tmp_path):
    replica = Driver(processes, tmp_path, generate_s=5, ticks=5)
    old, new = manifest(1, b"old"), manifest(2, b"new")
    replica.push(old, (0, b"old"))
    answer = replica.generate()
    wait_until(lambda: read_journal(tmp_path, "tick"))
    replica.push(new, (0, b"new"))
    [completion] = answer.result().completions
    assert len(completion.token_ids) == 5 and completion.cut_off
    assert list(completion.versions) == sorted(completion.versions) and set(completion.versions) == {1, 2}
    assert list(answer.result().weights) == [old.version, new.version]


def test_a_replica_that_holds_a_version_or_its_bytes_is_sent_nothing(processes, tmp_path):
    replica = Driver(processes, tmp_path)

    def from_own_copy(weights):
        return replica.stub.ReceiveWeights(pb.ReceiveWeightsRequest(job_id="job", weights=weights, from_own_copy=True))

    assert from_own_copy(manifest(1, b"good")).out_of_reach
    verification = replica.push(manifest(1, b"good"), (0, b"good")).verification
    assert from_own_copy(manifest(1, b"good")).verification == verification
    assert len(read_journal(tmp_path, "weights")) == 1
    assert from_own_copy(manifest(1, b"else")).out_of_reach and replica.version() == 1
    assert from_own_copy(manifest(2, b"good")).verification.version.step == replica.version() == 2
