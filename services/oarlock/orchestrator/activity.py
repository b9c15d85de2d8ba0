"""What a job is doing, and what it is waiting for."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from typing import NoReturn

from prometheus_client import CollectorRegistry, Histogram

from oarlock_common.service import SECONDS_BUCKETS
from oarlock_protos.v1.orchestrator_pb2 import JobStatus

log = logging.getLogger(__name__)

REMIND_S = 120


class Activity:
    def __init__(self, job_id: str, metrics: CollectorRegistry) -> None:
        self.job_id, self.state, self.step = job_id, "starting", 0
        self.commits = 0  # Since this process took the job up.
        self._holds: dict[str, str] = {}
        self.seconds: dict[str, float] = {}  # How long each phase last took.
        self._waiting_for, self._since = "", time.monotonic()
        self._histogram = Histogram(
            "oarlock_phase_seconds", "Time that the job waited.", ["phase"], buckets=SECONDS_BUCKETS, registry=metrics
        )

    @contextlib.contextmanager
    def phase(self, name: str, waiting_for: str) -> Iterator[None]:
        self._waiting_for, self._since = waiting_for, time.monotonic()
        try:
            yield
        finally:
            self._waiting_for = ""
        self.seconds[name] = time.monotonic() - self._since
        self._histogram.labels(name).observe(self.seconds[name])

    def hold(self, name: str, waiting_for: str) -> None:
        """Notes what work in the background is waiting for, or with "" that it no longer is."""
        self._holds[name] = waiting_for

    def status(self) -> JobStatus:
        waiting_for = "; ".join(filter(None, [self._waiting_for, *self._holds.values()]))
        return JobStatus(id=self.job_id, state=self.state, step=self.step, waiting_for=waiting_for)

    async def report_long_waits(self) -> NoReturn:
        while True:
            await asyncio.sleep(REMIND_S)
            waited, what = time.monotonic() - self._since, self.status().waiting_for
            if what and waited > REMIND_S:
                log.info("Waiting for %s (%.0f s)", what, waited)
