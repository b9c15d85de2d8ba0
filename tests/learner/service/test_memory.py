"""What the learner's service keeps from step to step, on a fake engine."""

import asyncio
import ctypes
import gc

import pytest

from oarlock_common.serving import rpc
from oarlock_common.serving.service import ServiceOptions
from oarlock_learner.service.server import LearnerService
from oarlock_protos.v1 import learner_pb2 as pb
from oarlock_protos.v1.common_pb2 import Job
from oarlock_protos.v1.learner_pb2_grpc import LearnerStub
from tests.learner.service.test_server import SETTINGS, step
from tests.support.processes import FAKE_ENGINES, ROOT

LIBC = ctypes.CDLL(None)
PROBE_TOKENS = 50_000
MANIFEST_BYTES = 8 * PROBE_TOKENS  # At least: an id and a log-probability for each.


class MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def allocated_bytes():
    """Allocated and not yet freed. tracemalloc does not see protobuf's memory."""
    gc.collect()
    LIBC.mallinfo2.restype = MallocInfo
    info = LIBC.mallinfo2()
    return info.uordblks + info.hblkhd


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="It needs glibc 2.33 or later.")
def test_only_the_newest_manifest_is_kept(monkeypatch):
    for name, value in {**FAKE_ENGINES, "PYTHONPATH": str(ROOT)}.items():
        monkeypatch.setenv(name, value)
    job = Job(id="job", settings_json=SETTINGS)

    async def train():
        service = LearnerService(ServiceOptions())
        async with service.listening(), rpc.channel(service.info.address) as channel:
            learner = LearnerStub(channel)
            try:
                await learner.Load(pb.LoadLearnerRequest(job=job, probe_token_ids=[1] * PROBE_TOKENS, incarnation="a"))
                for number in range(1, 51):
                    reply = await learner.Step(step(number))
                    if number == 10:
                        early = allocated_bytes()
                assert allocated_bytes() - early < 10 * MANIFEST_BYTES
                kept = await learner.Load(pb.LoadLearnerRequest(job=job, keep_incarnation="a", incarnation="b"))
                assert (kept.weights, kept.incarnation, kept.description) == (reply.weights, "a", "a fake learner")
            finally:
                await service.release()

    asyncio.run(train())
