"""Calls with no deadline, over a real connection."""

import asyncio
import socket

import pytest

from oarlock.orchestrator.workers import remote
from oarlock_common.errors import UnavailableError
from oarlock_common.serving import rpc
from oarlock_protos.v1 import learner_pb2 as pb
from oarlock_protos.v1.learner_pb2_grpc import LearnerServicer
from oarlock_protos.v1.orchestrator_pb2 import ServiceInfo


async def save_at(port):
    info = ServiceInfo(id="learner-0", role="learner", address=f"127.0.0.1:{port}")
    learner = remote.Remote(info, "job", 1, None)
    try:
        return await learner.call("Save", pb.WriteRequest(), None)
    finally:
        learner.lose(UnavailableError())
        await learner.close()


def test_a_call_ends_when_its_connection_goes_silent(monkeypatch):
    monkeypatch.setattr(remote, "_PING_S", 0.02)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(UnavailableError, match="on its connection"):
        asyncio.run(save_at(silent.getsockname()[1]))


def test_a_call_goes_on_for_as_long_as_its_service_answers_pings(monkeypatch):
    monkeypatch.setattr(remote, "_PING_S", 0.1)

    class Slow(LearnerServicer):
        async def Save(self, request, context):
            await asyncio.sleep(1.5)
            return pb.WriteReply(weights_hash="saved")

    async def main():
        server = await rpc.start_server("Learner", Slow(), "127.0.0.1:0")
        try:
            return await save_at(server.port)
        finally:
            await server.stop()

    assert asyncio.run(main()).weights_hash == "saved"
