"""What counts as the learner's progress, and what happens without it."""

import asyncio
import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from oarlock.orchestrator.workers.learner import step_chunks
from oarlock_common.errors import DeadlineError
from oarlock_learner import progress
from oarlock_learner.service import watchdog
from oarlock_protos.v1 import learner_pb2 as pb
from oarlock_protos.v1.common_pb2 import Job
from oarlock_protos.v1.learner_pb2_grpc import LearnerStub
from tests.support import virtual_time
from tests.support.services import start_service
from tests.support.settings import make_settings

DAY_S = 24 * 3600


def seconds_until_failure(reading):
    """None if a day's work ends. `reading` is given the seconds so far."""

    async def main():
        started = time.monotonic()

        async def read(request):
            return reading(int(time.monotonic() - started))

        try:
            await watchdog.guard(asyncio.sleep(DAY_S), read, 300, "step 1")
        except DeadlineError:
            return time.monotonic() - started

    return virtual_time.run(main())


@pytest.mark.parametrize(
    "reading, failure_s",
    [
        (lambda s: pb.ProgressReply(done={"waiting": 7, "working": s // 240}), None),
        (lambda s: pb.ProgressReply(done={"rank": min(s, 1000)}), 1300),
        (lambda s: pb.ProgressReply(done={"rank": 1} | ({"at times": 1} if s % 10 else {})), 305),
        (lambda s: pb.ProgressReply(done={"rank": s // 3600}, busy=True), None),
        (lambda s: pb.ProgressReply(done={"rank": 1}, busy=True), 7205),
    ],
    ids=["one rank works", "all stop", "an answer is no progress", "passes of an hour", "busy for ever"],
)
def test_work_fails_only_when_no_process_makes_progress(reading, failure_s):
    assert seconds_until_failure(reading) == failure_s


def test_bytes_that_are_written_or_read_count_as_progress(tmp_path):
    data, path = bytes(2 * progress.PIECE_BYTES), tmp_path / "shard"
    before = progress.pieces_done()
    path.write_bytes(data)
    written = progress.pieces_done()
    path.read_bytes()
    assert before + 2 <= written <= progress.pieces_done() - 2


def test_a_machine_is_busy_while_its_unwritten_data_shrinks(monkeypatch):
    kilobytes = iter([900_000, 500_000, 499_990])
    monkeypatch.setattr(progress, "_total", lambda path, *names: next(kilobytes))
    gauge = progress.FlushGauge()
    assert [gauge.is_busy() for _ in range(3)] == [False, True, False]


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_thread_that_spins_in_one_call_is_busy_only_on_a_cpu(on_cpu):
    with ThreadPoolExecutor(1) as thread:
        gauge, inside = thread.submit(progress.ThreadGauge, on_cpu).result(), threading.Event()

        def spin():
            inside.set()
            hashlib.pbkdf2_hmac("sha256", b"", b"", 3_000_000)

        def readings():
            time.sleep(0.02)
            gauge.is_busy()
            return [time.sleep(0.03) or gauge.is_busy() for _ in range(3)]

        assert not any(readings())
        thread.submit(spin)
        inside.wait()
        assert any(readings()) == on_cpu


@pytest.mark.slow
@pytest.mark.faults
def test_the_service_fails_a_step_in_which_no_rank_moves_and_not_a_longer_one_that_does(processes, tmp_path):
    learner = LearnerStub(start_service(processes, "learner", tmp_path, {"hang_at": 2, "passes": 12, "step_s": 6}))
    settings = make_settings(learner={"ranks": 2}, timeouts={"progress_s": 4}).model_dump_json()
    learner.Load(pb.LoadLearnerRequest(job=Job(id="job", settings_json=settings), probe_token_ids=[1, 2]))

    def step(number):
        return learner.Step(step_chunks(pb.StepHeader(job_id="job", step=number, settings_json=settings), []))

    assert step(1).weights.version.step == 1
    with pytest.raises(grpc.RpcError, match=r"No rank has made progress in step 2 for 4 s") as failure:
        step(2)
    assert failure.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
