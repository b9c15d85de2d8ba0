"""A cluster with credentials admits only their holders, on gRPC, the weight channel and HTTP."""

import http.client
import socket
import ssl
import stat

import grpc
import pytest

from oarlock.tools.credentials import make_credentials
from oarlock_common.serving import rpc, trust
from oarlock_protos.v1 import learner_pb2, orchestrator_pb2, reward_pb2, rollout_pb2
from tests.support.jobs import Job
from tests.support.processes import Processes
from tests.support.soundness import assert_sound
from tests.support.standing import up

CONTRACTS = {"orchestrator": orchestrator_pb2, "learner": learner_pb2, "rollout": rollout_pb2, "reward": reward_pb2}
SHARED_METHODS = ["/grpc.health.v1.Health/Check", "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    with Processes() as processes:
        job = Job(tmp_path_factory.mktemp("trust"), tiny_model(), processes, fake=True)
        job.command("credentials", "keys").finish()
        make_credentials(job.folder / "strangers")
        yield job, up(job, credentials=str(job.folder / "keys" / "service")).services()


def methods(role):
    [service] = CONTRACTS[role].DESCRIPTOR.services_by_name.values()
    return [f"/{service.full_name}/{method.name}" for method in service.methods]


def outcome(address, method, authority, token):
    with rpc.channel(address, authority, api=grpc) as channel:
        try:
            list(channel.stream_stream(method)(iter([b""]), metadata=rpc.bearer(token), timeout=60))
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


@pytest.mark.slow
def test_every_rpc_refuses_a_missing_wrong_or_lesser_credential(cluster):
    job, services = cluster
    read, submit, stranger = (trust.credentials(job.folder / n) for n in ("keys/read", "keys/submit", "strangers"))
    assert {service.role for service in services} == CONTRACTS.keys()
    for service in services:
        for method in methods(service.role) + SHARED_METHODS:
            name = method.rpartition("/")[2]
            assert outcome(service.address, method, None, None) == "UNAVAILABLE"  # It speaks only TLS.
            assert outcome(service.address, method, stranger, stranger) == "UNAVAILABLE"
            assert outcome(service.address, method, read, None) == "PERMISSION_DENIED"
            assert outcome(service.address, method, read, stranger) == "PERMISSION_DENIED"
            may_read = method in SHARED_METHODS or name in ("Status", "Find", "ReadLog", "ReadRewards")
            assert (outcome(service.address, method, read, read) != "PERMISSION_DENIED") == may_read
            if not may_read and (service.role != "orchestrator" or name == "Register"):
                assert outcome(service.address, method, read, submit) == "PERMISSION_DENIED"


@pytest.mark.slow
def test_a_reader_cannot_submit_and_no_secret_reaches_a_log_or_a_record(cluster):
    job, _ = cluster
    assert "needs credentials" in job.command("status").finish(2).stderr
    assert "No orchestrator answers" in job.command("status", "--credentials", "strangers/read").finish(1).stderr
    assert "learner-0" in job.command("status", "--credentials", "keys/read").finish().stdout
    refusal = job.command("submit", "job.yaml", "--credentials", "keys/read").finish(2).stderr
    assert "needs the submit credential, and the read one was given" in refusal
    assert "`service` folder" in job.command("service", "reward", "--credentials", "keys/submit").finish(2).stderr
    assert "already exists" in job.command("credentials", "keys").finish(2).stderr
    job.command("submit", "job.yaml", "--wait", env={"OARLOCK_CREDENTIALS": "keys/submit"}).finish()
    assert_sound(job, 3)

    keys = job.folder / "keys"
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (keys, *keys.rglob("*")))
    secrets = [path.read_bytes().strip() for path in (*keys.glob("*/token"), keys / "service" / "weights.secret")]
    written = [path.read_bytes() for top in (job.output, job.cluster) for path in top.rglob("*") if path.is_file()]
    assert not any(secret in content for secret in secrets for content in written)


@pytest.mark.slow
def test_metrics_need_tls_and_a_token(cluster):
    job, services = cluster
    read, stranger = (trust.credentials(job.folder / name) for name in ("keys/read", "strangers"))
    context = ssl.create_default_context(cafile=read.folder / "ca.pem")
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    for service in services:
        host, port = service.metrics_url.removeprefix("https://").removesuffix("/metrics").split(":")
        for token, status in [(None, 401), (stranger, 401), (read, 200)]:
            connection = http.client.HTTPConnection(host, port)
            connection.sock = context.wrap_socket(socket.create_connection((host, port)), server_hostname="oarlock")
            connection.request("GET", "/metrics", headers=dict(rpc.bearer(token)))
            reply = connection.getresponse()
            assert (reply.status, b"oarlock_" in reply.read()) == (status, status == 200)
        with pytest.raises((OSError, http.client.HTTPException)):
            plain = http.client.HTTPConnection(host, port)
            plain.request("GET", "/metrics")
            plain.getresponse()


@pytest.mark.slow
def test_a_message_over_the_limit_is_refused(cluster):
    job, services = cluster
    read = trust.credentials(job.folder / "keys" / "read")
    with rpc.channel(services[0].address, read, api=grpc) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary("/oarlock.v1.Orchestrator/Status")(
            bytes(rpc.MAX_MESSAGE_BYTES + 1), metadata=rpc.bearer(read)
        )
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
